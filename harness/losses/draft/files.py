"""Saves, loads and warm-starts drafts. A run saves the layout of SGLang; all three layouts can be loaded."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from harness.data.examples import Dataset, TextExample
from harness.distributed.device import is_simulated
from harness.errors import UserError
from harness.io.run_folder import RunFolder
from harness.losses.draft.architecture import Architecture, GruHeadSpec, MarkovHeadSpec
from harness.losses.draft.blocks import most_frequent_targets
from harness.losses.draft.layouts import Json, read_config, sglang_config
from harness.losses.draft.model import DraftModel
from harness.models.saving import SINGLE_FILE, write_safetensors
from harness.models.source import ModelSource
from harness.terminal import command_line

FORMAT_VERSION = 1

# Some layouts carry the target's matrices, or the draft vocabulary a second time.
_IGNORED_TENSORS = ("embed_tokens.", "lm_head.", "verifier_", "t2d")


def save_draft(
    folder: Path,
    shape: Architecture,
    weights: Mapping[str, Tensor],
    num_anchors: int,
    target: str,
    served_dtype: torch.dtype = torch.float32,
) -> None:
    """Holds one of `weights` at a time. They stay in float32, and a server casts them to `served_dtype`."""
    _write_config(folder, sglang_config(shape, num_anchors, dtype_name(served_dtype)), target)
    write_safetensors(folder / SINGLE_FILE, meta_draft(shape).state_dict(), weights.items())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def write_files(folder: Path, config: Json, weights: Mapping[str, Tensor], target: str) -> None:
    _write_config(folder, config, target)
    save_file(dict(weights), folder / SINGLE_FILE, metadata={"format": "pt"})


def _write_config(folder: Path, config: Json, target: str) -> None:
    config = {**config, "lockstep": {"version": FORMAT_VERSION, "target": target}}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def read_architecture(folder: Path) -> Architecture:
    """Also checks the tensors' names and shapes against it, reading only the safetensors headers."""
    path = folder / "config.json"
    try:
        shape = read_config(json.loads(path.read_text(encoding="utf-8")))
        expected = {name: list(weight.shape) for name, weight in meta_draft(shape).state_dict().items()}
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Name the folder of a draft or a run.") from error
    except KeyError as error:
        raise UserError(f"{path} has no key {error}. Name a DFlash, Domino or DSpark draft.") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a draft that Lockstep can load: {error}. Name another.") from error
    found = _tensor_shapes(folder)
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise UserError(
                f"The tensor {name} is {found.get(name, 'absent')} in {folder}, but should be "
                f"{expected.get(name, 'absent')} for the draft that config.json describes. Name another draft."
            )
    return shape


def read_weights(folder: Path) -> dict[str, Tensor]:
    return dict(_each_weight(folder))


def _each_weight(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in _weight_files(folder):
        with safe_open(path, "pt") as file:
            names = [name for name in file.offset_keys() if not name.startswith(_IGNORED_TENSORS)]
        for name in names:
            with safe_open(path, "pt") as file:  # opened for each, so that no mapped page stays resident
                yield name, file.get_tensor(name)


def load_draft(folder: Path) -> DraftModel:
    return draft_from(read_architecture(folder), read_weights(folder))


def draft_from(architecture: Architecture, weights: Mapping[str, Tensor]) -> DraftModel:
    """The draft shares memory with those of `weights` that are float32."""
    draft = meta_draft(architecture)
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


def meta_draft(architecture: Architecture) -> DraftModel:
    with torch.device("meta"):
        return DraftModel(architecture)


def _weight_files(folder: Path) -> list[Path]:
    if files := sorted(folder.glob("model*.safetensors")):
        return files
    raise UserError(f"{folder} has no model.safetensors. Pickled weights are not read; convert them to safetensors.")


def _tensor_shapes(folder: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in _weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                names = [name for name in file.offset_keys() if not name.startswith(_IGNORED_TENSORS)]
                shapes |= {name: file.get_slice(name).get_shape() for name in names}
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} cannot be read ({error}). Copy or download it again.") from error
    return shapes


@torch.no_grad()
def initial_draft(shape: Architecture, warm_start: str | None, train: Dataset[TextExample]) -> DraftModel:
    draft = DraftModel(shape)
    if warm_start is not None:
        own = draft.state_dict(keep_vars=True)  # with its vocabulary; `warm_architecture` has checked the names
        for name, weight in () if is_simulated() else _each_weight(draft_folder(warm_start)):
            own[name].copy_(weight)
    elif shape.draft_vocab_size is not None:
        draft.set_vocabulary(torch.from_numpy(most_frequent_targets(train, shape.vocab_size, shape.draft_vocab_size)))
    return draft


def draft_folder(path: str) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise UserError(f"loss.warm_start={path} is not a folder. Name a run, or a draft that you have downloaded.")
    return run.export if (run := RunFolder(folder)).is_run else folder


def warm_architecture(path: str, configured: Architecture, source: ModelSource) -> Architecture:
    """The saved draft's architecture. It must match the config in everything but the block size."""
    saved = read_architecture(draft_folder(path))
    check_target(saved, source, f"loss.warm_start={path}")
    needed, given = _as_overrides(saved), _as_overrides(configured)
    if saved.num_layers != configured.num_layers:
        del given["loss.target_layer_ids"]  # their default changes with the layers
    if changes := [f"{key}={_override_value(value)}" for key, value in needed.items() if given.get(key) != value]:
        raise UserError(
            f"loss.warm_start={path} has another shape than the config. It fits with: {command_line(*changes)}"
        )
    return replace(saved, block_size=configured.block_size, num_target_layers=configured.num_target_layers)


def _as_overrides(shape: Architecture) -> dict[str, Any]:
    method, keys = "dflash", dict[str, Any]()
    match shape.head:
        case MarkovHeadSpec(kind, rank, feeds_confidence):
            method = "dspark"
            keys = {"markov_head_type": kind, "markov_rank": rank, "confidence_head_with_markov": feeds_confidence}
        case GruHeadSpec(state_size, rank, pure_prefix):
            method = "domino"
            keys = {"gru_hidden_dim": state_size, "emb_dim": rank, "pure_draft_prefix_len": pure_prefix}
            keys["shift_label"] = bool(shape.shift)
    for name in ("num_layers", "target_layer_ids", "mask_token_id", "draft_vocab_size"):
        keys[name] = getattr(shape, name)
    return {"loss": method} | {f"loss.{name}": value for name, value in keys.items()}


def _override_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
