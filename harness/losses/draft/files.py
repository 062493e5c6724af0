"""Saves and loads drafts. A run saves the layout of SGLang; every layout can be loaded."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from harness.errors import UserError
from harness.io.run_folder import RunFolder
from harness.losses.draft.architecture import (
    Architecture,
    CustomSpec,
    DFlash2Spec,
    Eagle3Spec,
    GruHeadSpec,
    MarkovHeadSpec,
)
from harness.losses.draft.layout_reader import read_config
from harness.losses.draft.layouts import EAGLE3_LAYER, Json, lockstep_keys, method_name, sglang_config
from harness.losses.draft.methods.dflash2 import DFlash2
from harness.losses.draft.methods.domino import Domino
from harness.losses.draft.methods.dspark import DSpark
from harness.losses.draft.methods.eagle3 import Eagle3
from harness.losses.draft.model import BlockDraft, Draft
from harness.models.config import ModelConfig, check_model_name
from harness.models.model_files import dtype_name
from harness.models.safetensors_files import INDEX, SINGLE_FILE, StoredTensor, list_tensors, write_safetensors
from harness.models.source import ModelSource

FORMAT_VERSION = 1

_CLASSES: dict[type, type[Draft]] = {
    type(None): BlockDraft,
    MarkovHeadSpec: DSpark,
    GruHeadSpec: Domino,
    DFlash2Spec: DFlash2,
    Eagle3Spec: Eagle3,
}
_COMPARED_ROWS, _ROUNDING = 256, 0.01


def save_draft(
    folder: Path,
    shape: Architecture,
    weights: Mapping[str, Tensor],
    num_anchors: int | None,
    target: str,
    served_dtype: torch.dtype = torch.float32,
) -> None:
    """Holds one of `weights` at a time. They stay in float32, and a server casts them to `served_dtype`."""
    _write_config(folder, sglang_config(shape, num_anchors, dtype_name(served_dtype)), shape, target)
    write_safetensors(folder / SINGLE_FILE, meta_draft(shape).state_dict(), weights.items())


def write_files(folder: Path, config: Json, shape: Architecture, weights: Mapping[str, Tensor], target: str) -> None:
    _write_config(folder, config, shape, target)
    save_file(dict(weights), folder / SINGLE_FILE, metadata={"format": "pt"})


def _write_config(folder: Path, config: Json, shape: Architecture, target: str) -> None:
    config = {**config, "lockstep": {"version": FORMAT_VERSION, "target": target, **lockstep_keys(shape)}}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def read_architecture(folder: Path, target: ModelSource | None = None, own: CustomSpec | None = None) -> Architecture:
    """Also checks the tensors' names and shapes against it, reading only the safetensors headers.

    `own` is the user's method that the config names, if any.
    """
    path, depth = folder / "config.json", target.config.num_hidden_layers if target else None
    try:
        shape = read_config(json.loads(path.read_bytes()), depth)
        if own and shape.head == own:
            shape = replace(shape, head=own)
        expected = {name: list(weight.shape) for name, weight in meta_draft(shape).state_dict().items()}
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Name the folder of a draft or a run.") from error
    except KeyError as error:
        raise UserError(
            f"{path} has no key {error}. Name an EAGLE-3, DFlash, DFlash2, Domino or DSpark draft."
        ) from error
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a draft that Lockstep can load: {error}. Name another.") from error
    found = {name: tensor.shape for name, tensor in _stored_tensors(folder, shape).items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise UserError(
                f"The tensor {name} is {found.get(name, 'absent')} in {folder}, but should be "
                f"{expected.get(name, 'absent')} for the draft that config.json describes. Name another draft."
            )
    return shape


def read_weights(folder: Path, shape: Architecture) -> dict[str, Tensor]:
    return dict(each_weight(folder, shape))


def each_weight(folder: Path, shape: Architecture) -> Iterator[tuple[str, Tensor]]:
    return ((name, tensor.read()) for name, tensor in _stored_tensors(folder, shape).items())


def _our_names(stored: list[str], shape: Architecture) -> dict[str, str]:
    """Some layouts also carry the target's matrices, or the draft vocabulary a second time."""
    if isinstance(shape.head, CustomSpec):
        return {name: name for name in stored}
    is_eagle3 = isinstance(shape.head, Eagle3Spec)
    ignored: tuple[str, ...] = ("embed_tokens.", "verifier_", "t2d")
    ignored += ("lm_head.",) * (not is_eagle3) + ("d2t",) * (not shape.draft_vocab_size)
    names = [name for name in stored if not name.startswith(ignored)]
    theirs, ours = EAGLE3_LAYER["speculators"], EAGLE3_LAYER["sglang"]
    return {name: name.replace(theirs, ours) if is_eagle3 else name for name in names}


def load_draft(folder: Path) -> Draft:
    shape = read_architecture(folder)
    return draft_from(shape, read_weights(folder, shape))


def draft_from(architecture: Architecture, weights: Mapping[str, Tensor]) -> Draft:
    """The draft shares memory with those of `weights` that are float32."""
    head = architecture.head  # a user's may have buffers that are not saved
    draft = head.build(architecture) if isinstance(head, CustomSpec) and head.build else meta_draft(architecture)
    draft.load_state_dict(weights, assign=True)
    return draft.float()


def check_target(shape: Architecture, source: ModelSource, subject: str) -> None:
    target = source.config
    for what, drafted_for, found in (
        ("hidden size", shape.hidden_size, target.hidden_size),
        ("vocabulary", shape.vocab_size, target.vocab_size),
        ("depth", shape.num_target_layers or target.num_hidden_layers, target.num_hidden_layers),
    ):
        if drafted_for != found:
            raise UserError(
                f"{subject} needs a target with a {what} of {drafted_for}, but that of {source.name} is {found}. "
                "Set model.name to the draft's own target."
            )
    if shape.target_layer_ids[-1] > target.num_hidden_layers - 2:
        raise UserError(
            f"{subject} reads layer {shape.target_layer_ids[-1]}, and the last that can be read in {source.name} is "
            f"{target.num_hidden_layers - 2}. Set model.name to the draft's own target."
        )


def meta_draft(architecture: Architecture) -> Draft:
    head = architecture.head
    build = head.build if isinstance(head, CustomSpec) else _CLASSES[type(head)]
    if build is None:
        raise UserError(
            f"The draft is a {method_name(architecture)}, a method of its author's own. Name the run that trained it, "
            "or use it with that run's loss config."
        )
    with torch.device("meta"):
        return build(architecture)


def _weight_files(folder: Path) -> list[Path]:
    if files := sorted(folder.glob("model*.safetensors")):
        return files
    raise UserError(f"{folder} has no model.safetensors. Pickled weights are not read; convert them to safetensors.")


def _stored_tensors(folder: Path, shape: Architecture) -> dict[str, StoredTensor]:
    """By our names."""
    stored: dict[str, StoredTensor] = {}
    for path in _weight_files(folder):
        try:
            stored |= list_tensors(path)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} cannot be read ({error}). Copy or download it again.") from error
    return {name: stored[key] for key, name in _our_names(list(stored), shape).items()}


def draft_folder(name: str, key: str, reader: ModelSource | None = None) -> Path:
    """Of a run, a draft's folder or a hub id, which `key` names. A run's `reader` pins the hub's commit."""
    if (folder := Path(name).expanduser()).is_dir():
        return run.export if (run := RunFolder(folder)).is_run else folder
    check_model_name(key, name)
    hub = reader.companion(name, key) if reader else ModelSource(ModelConfig(name, None, False), key)
    for file in set(hub.optional_json(INDEX).get("weight_map", {}).values()) or [SINGLE_FILE]:
        hub.optional_file(file)
    return hub.file("config.json").parent


def check_shared_matrices(folder: Path, draft: Draft, embedding: Tensor, output: Tensor) -> None:
    """We use the target's matrices, so any copies in the file must be those. It compares some of their rows."""
    wanted = {"embed_tokens.weight": (embedding, None), "lm_head.weight": (output, draft.tokens)}
    own = draft.state_dict().keys()
    for path in _weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in (wanted.keys() - own) & set(file.keys()):
                (matrix, tokens), stored = wanted[name], file.get_slice(name)
                step = max(1, stored.get_shape()[0] // _COMPARED_ROWS)
                theirs, ours = stored[::step].float(), (matrix[::step] if tokens is None else matrix[tokens[::step]])
                if theirs.shape != ours.shape or (theirs - ours.cpu()).norm() > _ROUNDING * theirs.norm():
                    raise UserError(
                        f"The {name} in {folder} is not the target's, and a draft with its own is not supported. "
                        "If it was trained for another target, set model.name to that."
                    )
