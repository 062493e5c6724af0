"""A run's trained weights, in a checkpoint or an export, and how a loss on any layout loads them."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn

from harness.distributed.tensors import local_part, local_rows
from harness.engine.loss import AnyLoss, Loss
from harness.errors import UserError, listed
from harness.io.checkpoints import MANIFEST, Checkpoint, describe_file
from harness.io.digests import value_digest
from harness.io.files import staged_folder
from harness.terminal import shown_path

_MAX_LISTED = 3


@dataclass(frozen=True)
class SavedWeights:
    path: Path
    step: int

    @property
    def is_checkpoint(self) -> bool:
        return (self.path / MANIFEST).exists()

    def digest(self) -> str | None:
        """Of the contents, which are read to check them. None if they are damaged or gone."""
        if self.is_checkpoint:
            checkpoint = Checkpoint(self.step, self.path)
            return None if checkpoint.damage() else value_digest(checkpoint.manifest()["files"])
        return value_digest([describe_file(file) for file in self._files()]) if self._files() else None

    def link_to(self, folder: Path) -> None:
        """Hard links, which take no room; or copies, on another file system."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        with staged_folder(folder, folder.with_name(f".{folder.name}.partial")) as partial:
            for file in self._files():
                try:
                    os.link(file, partial / file.name)
                except OSError:
                    shutil.copyfile(file, partial / file.name)

    @torch.no_grad()
    def load(self, loss: AnyLoss, without: tuple[str, ...] = ()) -> None:
        """In place, and without collectives: each rank reads the rows that it holds.

        Of a checkpoint, the names that begin with one of `without` are passed over.
        """
        state = loss.state_dict()
        # A loss may have built more from such a table. Unless it builds that anew, the table must stay as it is.
        tables = {name: each.clone() for name, each in state.items() if each.ndim and each.dtype == torch.int64}
        if self.is_checkpoint:
            self._load_checkpoint(loss, without)
        else:
            self._load_export(loss)
        if type(loss).after_restore is not Loss.after_restore:
            loss.after_restore()
        elif changed := [name for name, table in tables.items() if table.any() and not table.equal(state[name])]:
            raise UserError(
                f"The loss has built the table {listed(changed)} from its training data or its settings, and "
                f"{shown_path(self.path)} has another. Use the training data and the loss keys of that run."
            )

    def _files(self) -> list[Path]:
        return sorted(self.path.glob("*" if self.is_checkpoint else "*.safetensors"))

    def _load_checkpoint(self, loss: nn.Module, without: tuple[str, ...]) -> None:
        from harness.engine.checkpoint_state import CheckpointReader, weight_shapes  # takes a second to import

        reader = CheckpointReader(self.path)
        wanted, found = (
            {name: shape for name, shape in shapes.items() if not name.startswith(without)}
            for shapes in (weight_shapes(loss), reader.weight_shapes())
        )
        if problem := _difference(wanted, found):
            raise UserError(
                f"The weights in {shown_path(self.path)} do not fit this loss: {problem}. Use the model and the sizes "
                "of that run. To train a part of it with another loss, name its export in model.name."
            )
        reader.load_weights(loss, without)

    def _load_export(self, loss: nn.Module) -> None:
        """It must have every tensor under its name in the `state_dict`, less the first parts of that name."""
        readers = [safe_open(file, "pt") for file in self._files()]
        stored = {name: reader for reader in readers for name in reader.keys()}  # noqa: SIM118
        state, sources = loss.state_dict(keep_vars=True), dict[torch.Tensor, str]()
        for name, tensor in state.items():
            endings = [name.split(".", depth)[-1] for depth in range(name.count(".") + 1)]
            endings += [f"base_model.model.{each.replace('.default.', '.')}" for each in endings]  # peft's names
            if source := next((ending for ending in endings if ending in stored), None):
                sources.setdefault(tensor, source)
        wanted = {sources.get(tensor, name): tensor.shape for name, tensor in state.items()}
        found = {name: torch.Size(stored[name].get_slice(name).get_shape()) for name in sources.values()}
        # An export may hold more than the loss does, such as an image encoder; but no more of what the loss trains.
        kinds = {re.sub(r"\d+", "", name) for name in found}
        extra = [
            name for name in stored if name not in found and (".lora_" in name or re.sub(r"\d+", "", name) in kinds)
        ]
        problem = _difference(wanted, found | dict.fromkeys(extra, torch.Size()))
        if problem or len(found) < len(sources):
            raise UserError(
                f"The run has no checkpoint of its last step, and {shown_path(self.path)} does not hold this loss's "
                f"weights: {problem or 'it has one tensor for several'}. Name an earlier checkpoint, or train again "
                "with checkpoint.keep_finished=true. An exported model can also start a run, in model.name."
            )
        for tensor, source in sources.items():
            reader, part = stored[source], local_part(tensor)
            part.copy_(reader.get_tensor(source) if part is tensor else reader.get_slice(source)[local_rows(tensor)])


def _difference(wanted: Mapping[str, torch.Size], found: Mapping[str, torch.Size]) -> str:
    resized = [
        f"{name} ({list(found[name])} there, {list(shape)} here)"
        for name, shape in wanted.items()
        if found.get(name, shape) != shape
    ]
    kinds = {
        "it lacks {}": [name for name in wanted if name not in found],
        "the loss has no {}": [name for name in found if name not in wanted],
        "shapes differ in {}": resized,
    }
    return "; ".join(words.format(listed(names, _MAX_LISTED)) for words, names in kinds.items() if names)
