"""A draft's initial weights: new ones, or those of a saved draft that fits the config."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.data.examples import Dataset, TextExample
from harness.distributed.device import is_simulated
from harness.errors import UserError
from harness.losses.draft.architecture import Architecture, CustomSpec, Eagle3Spec, GruHeadSpec, MarkovHeadSpec
from harness.losses.draft.blocks import most_frequent_targets
from harness.losses.draft.files import check_target, draft_folder, each_weight, read_architecture
from harness.losses.draft.layouts import method_name
from harness.losses.draft.model import Draft
from harness.models.source import ModelSource
from harness.terminal import command_line

KEY = "loss.warm_start"
NamedWeights = Iterable[tuple[str, Tensor]]


@torch.no_grad()
def initial_draft(
    build: Callable[[], Draft],
    saved: Path | None,
    train: Dataset[TextExample],
    output: Tensor,
    given: NamedWeights = (),
) -> Draft:
    """`output` is the target's matrix. `given` replaces random weights of a new draft."""
    draft = build()
    draft.initialise()
    shape = draft.architecture
    if saved is not None:  # with its vocabulary; `warm_architecture` has checked the names
        given = () if is_simulated() else each_weight(saved, shape)
    else:
        if shape.draft_vocab_size is not None:
            frequent = most_frequent_targets(train, shape.vocab_size, shape.draft_vocab_size)
            draft.set_vocabulary(torch.from_numpy(frequent))
        if draft.own_output is not None:
            draft.own_output.copy_(output if draft.tokens is None else output[draft.tokens])
    own = draft.state_dict(keep_vars=True)
    for name, weight in given:
        own[name].copy_(weight)
    return draft


def warm_architecture(path: str, configured: Architecture, source: ModelSource) -> Architecture:
    """The saved draft's architecture. It must match the config in everything but the block size."""
    own = configured.head if isinstance(configured.head, CustomSpec) else None
    saved = read_architecture(draft_folder(path, KEY, source), source, own)
    check_target(saved, source, f"{KEY}={path}")
    needed, given = _as_overrides(saved), _as_overrides(configured)
    if saved.num_layers != configured.num_layers or saved.lead != configured.lead:
        del given["loss.target_layer_ids"]  # their default would change
    if changes := [f"{key}={_override_value(value)}" for key, value in needed.items() if given.get(key) != value]:
        raise UserError(f"{KEY}={path} has another shape than the config. It fits with: {command_line(*changes)}")
    return replace(saved, block_size=configured.block_size, num_target_layers=configured.num_target_layers)


def _as_overrides(shape: Architecture) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    match shape.head:
        case MarkovHeadSpec(kind, rank, feeds_confidence):
            keys = {"markov_head_type": kind, "markov_rank": rank, "confidence_head_with_markov": feeds_confidence}
        case GruHeadSpec(state_size, rank, pure_prefix):
            keys = {"gru_hidden_dim": state_size, "emb_dim": rank, "pure_draft_prefix_len": pure_prefix}
            keys["shift_label"] = bool(shape.shift)
        case CustomSpec():
            keys = {"shift_label": bool(shape.shift)}
        case spec if spec is not None:
            keys = asdict(spec)
    names = ["target_layer_ids", "draft_vocab_size", "sliding_window"]
    names += ["window_from_anchor"] * bool(shape.sliding_layers)
    if not isinstance(shape.head, Eagle3Spec):
        names += ["num_layers", "mask_token_id"]
        keys["sliding_layers"] = shape.sliding_layers if 0 < len(shape.sliding_layers) < shape.num_layers else None
        keys["causal_blocks"] = None if shape.causal_layers == shape.sliding_layers else bool(shape.causal_layers)
    keys |= {name: getattr(shape, name) for name in names}
    method = {"loss._target_" if isinstance(shape.head, CustomSpec) else "loss": method_name(shape)}
    return method | {f"loss.{name}": value for name, value in keys.items()}


def _override_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
