"""Rewrites a run's draft in a server's layout."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import disable_progress_bar

from harness.errors import UserError
from harness.io.files import new_folder
from harness.losses.draft.architecture import Architecture, Eagle3Spec
from harness.losses.draft.files import check_target, read_architecture, read_weights, write_files
from harness.losses.draft.layouts import (
    EAGLE3_LAYER,
    LAYOUTS,
    deepspec_config,
    llama_cpp_config,
    sglang_config,
    speculators_config,
)
from harness.losses.draft.server_commands import Export, instructions
from harness.losses.draft.servers import Support
from harness.models.config import TINY
from harness.models.model_files import dtype_name, save_tokenizer
from harness.models.source import ModelSource


def convert_draft(
    saved: Path, layout: str, source: ModelSource, num_anchors: int | None, output: Path, dtype: str | None
) -> str:
    """Returns what to tell the user."""
    return f"Wrote {output}.\n\n{instructions(export_draft(saved, layout, source, num_anchors, output, dtype))}"


def first_layout(saved: Path, source: ModelSource) -> str:
    """That can hold the draft. If none can, the export will say why."""
    support = Support(read_architecture(saved, source), source)
    return next((layout for layout in LAYOUTS if not support.unsupported_by(layout)), LAYOUTS[0])


def export_draft(
    saved: Path, layout: str, source: ModelSource, num_anchors: int | None, output: Path, dtype: str | None = None
) -> Export:
    """Writes it in `dtype`, or else in the target's."""
    dtype = dtype or dtype_name(source.stored_dtype)
    shape = read_architecture(saved, source)
    _check_layout(layout, Support(shape, source))
    check_target(shape, source, str(saved))
    output = output.expanduser().resolve()
    target, revision = _target_for_servers(source, output)
    with new_folder(output) as folder:
        weights = read_weights(saved, shape)
        if layout == "speculators":
            config = speculators_config(shape, target, source.own_config.architectures or [], dtype)
            weights = _speculators_weights(shape, weights, source)
        elif layout == "deepspec":
            config, model = deepspec_config(shape, num_anchors, dtype), _model(source)
            weights["embed_tokens.weight"] = model.get_input_embeddings().weight
            weights["lm_head.weight"] = model.get_output_embeddings().weight
        else:
            config = (llama_cpp_config if layout == "llama.cpp" else sglang_config)(shape, num_anchors, dtype)
            if isinstance(shape.head, Eagle3Spec):  # its readers expect both, also with the full vocabulary
                weights |= _vocabulary_maps(shape, weights)
            else:
                weights |= _block_vocabulary(shape, weights, source)
        write_files(
            folder, config, shape, {name: _cast(name, weight, dtype) for name, weight in weights.items()}, target
        )
        if source.name == TINY:
            _save_tiny_target(source, folder / "target")
        elif source.settings.text_keys:
            save_tokenizer(source, source.tokenizer, folder / "tokenizer")
    return Export(output, layout, dtype, shape, source, target, revision)


def _check_layout(layout: str, support: Support) -> None:
    if not (unmet := support.unsupported_by(layout)):
        return
    others = " or ".join(f"--layout {other}" for other in LAYOUTS if not support.unsupported_by(other))
    hint = f"Use {others}." if others else f"No other layout can hold this draft either: train with {unmet[0].fix}."
    raise UserError(f"The {layout} layout cannot hold {unmet[0].what}. {hint}")


def _target_for_servers(source: ModelSource, output: Path) -> tuple[str, str | None]:
    if source.name == TINY:
        return str(output / "target"), None
    folder = Path(source.name).expanduser()
    return (str(folder.resolve()), None) if folder.is_dir() else (source.name, source.revision)


def _save_tiny_target(source: ModelSource, folder: Path) -> None:
    """It is on neither the hub nor the disk, so the export must include it."""
    disable_progress_bar()
    _model(source).save_pretrained(folder)
    save_tokenizer(source, source.tokenizer, folder)


def _speculators_weights(shape: Architecture, weights: dict[str, Tensor], source: ModelSource) -> dict[str, Tensor]:
    if not isinstance(shape.head, Eagle3Spec):
        return weights | _block_vocabulary(shape, weights, source)
    maps = _vocabulary_maps(shape, weights) if shape.draft_vocab_size else {}
    renamed = {name.replace(EAGLE3_LAYER["sglang"], EAGLE3_LAYER["speculators"]): weights[name] for name in weights}
    # Without the embedding, speculators silently has a wrong one.
    return renamed | maps | {"embed_tokens.weight": _model(source).get_input_embeddings().weight}


def _block_vocabulary(shape: Architecture, weights: dict[str, Tensor], source: ModelSource) -> dict[str, Tensor]:
    """No server selects the rows from the target's matrix itself."""
    if not shape.draft_vocab_size:
        return {}
    maps = _vocabulary_maps(shape, weights)
    return maps | {"lm_head.weight": _model(source).get_output_embeddings().weight[maps["t2d"]]}


def _vocabulary_maps(shape: Architecture, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    offsets = weights.get("d2t", torch.zeros(shape.vocab_size, dtype=torch.int64))
    tokens = offsets + torch.arange(len(offsets))
    return {"d2t": offsets, "t2d": torch.zeros(shape.vocab_size, dtype=torch.bool).index_fill_(0, tokens, True)}


def _model(source: ModelSource) -> Any:
    return source.causal_lm(source.stored_dtype)


def _cast(name: str, weight: Tensor, dtype: str) -> Tensor:
    if not weight.is_floating_point():
        return weight
    cast = weight.detach().to(getattr(torch, dtype), copy=True)  # safetensors refuses tied tensors
    if cast.isinf().any():
        raise UserError(f"The draft's {name} has values too large for {dtype}. Use --dtype bfloat16.")
    return cast
