"""A draft's initial weights: new ones, or those of a trained draft in any layout."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.data.examples import Dataset, TextExample
from harness.errors import UserError
from harness.io.run_folder import RunFolder
from harness.losses.draft.anchors import most_frequent_targets
from harness.losses.draft.architecture import Architecture, GruHeadSpec, MarkovHeadSpec
from harness.losses.draft.files import check_target, read_architecture, read_weights
from harness.losses.draft.model import DraftModel
from harness.models.source import ModelSource


def initial_draft(shape: Architecture, warm_start: str | None, train: Dataset[TextExample]) -> DraftModel:
    draft = DraftModel(shape)
    if warm_start is not None:
        draft.load_state_dict(read_weights(draft_folder(warm_start)))  # with its vocabulary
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
            f"loss.warm_start={path} has another shape than the config. It fits with: {shlex.join(changes)}"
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
