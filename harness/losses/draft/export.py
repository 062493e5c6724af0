"""Rewrites a run's draft in a server's layout, and gives the command that serves it."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import UserError
from harness.io.files import new_folder
from harness.losses.draft.architecture import Architecture, GruHeadSpec, MarkovHeadSpec
from harness.losses.draft.files import (
    check_target,
    draft_from,
    dtype_name,
    read_architecture,
    read_weights,
    write_files,
)
from harness.losses.draft.layouts import LAYOUTS, deepspec_config, sglang_config, speculators_config
from harness.models.config import TINY
from harness.models.meta_init import meta_causal_lm
from harness.models.model_files import save_tokenizer
from harness.models.source import ModelSource, save_pretrained


def export_draft(
    saved: Path, layout: str, source: ModelSource, num_anchors: int, output: Path, dtype: str | None = None
) -> list[str]:
    """Writes it in `dtype`, or else in the target's. Returns the command that serves it."""
    target_dtype = dtype_name(source.stored_dtype)
    dtype = dtype or target_dtype
    shape = read_architecture(saved)
    check_layout(layout, shape)
    check_target(shape, source, str(saved))
    if layout == "speculators" and not any("embed_tokens." in name for name in meta_causal_lm(source).state_dict()):
        raise UserError(
            f"speculators finds a target's tensors by Llama's names, which {source.name} lacks. Use --layout sglang."
        )
    output = output.expanduser().resolve()
    target, revision = _target_for_servers(source, output)
    with new_folder(output) as folder:
        weights = read_weights(saved)
        if layout == "speculators":
            config = speculators_config(shape, target, source.own_config.architectures or [], dtype)
            weights |= _reduced_vocabulary(shape, weights, source)
        elif layout == "deepspec":
            config, model = deepspec_config(shape, num_anchors, dtype), _model(source)
            weights["embed_tokens.weight"] = model.get_input_embeddings().weight
            weights["lm_head.weight"] = model.get_output_embeddings().weight
        else:
            config = sglang_config(shape, num_anchors, dtype)
        write_files(folder, config, {name: _cast(name, weight, dtype) for name, weight in weights.items()}, target)
        if source.name == TINY:
            _save_tiny_target(source, folder / "target")
        elif source.settings.text_keys:
            save_tokenizer(source, source.tokenizer, folder / "tokenizer")
    options = _dtype_option(layout, dtype, target_dtype) + _tokenizer_option(layout, output / "tokenizer")
    return command(layout, shape, target, revision, output) + options


def _dtype_option(layout: str, dtype: str, target_dtype: str) -> list[str]:
    """A server must run both models in one dtype. Left to itself, SGLang runs float32 weights in float16."""
    if layout == "deepspec" or dtype == target_dtype != "float32":
        return []
    return ["--dtype", "bfloat16" if dtype == "float32" else dtype]


def _tokenizer_option(layout: str, saved: Path) -> list[str]:
    """A server must show the target the prompts that the draft was trained on."""
    option = {"speculators": "--tokenizer", "sglang": "--tokenizer-path"}.get(layout)
    return [option, str(saved)] if option and saved.is_dir() else []


def _target_for_servers(source: ModelSource, output: Path) -> tuple[str, str | None]:
    if source.name == TINY:
        return str(output / "target"), None
    folder = Path(source.name).expanduser()
    return (str(folder.resolve()), None) if folder.is_dir() else (source.name, source.revision)


def _save_tiny_target(source: ModelSource, folder: Path) -> None:
    """It is on neither the hub nor the disk, so the export must include it."""
    save_pretrained(_model(source), folder)
    save_tokenizer(source, source.tokenizer, folder)


def _reduced_vocabulary(shape: Architecture, weights: dict[str, Tensor], source: ModelSource) -> dict[str, Tensor]:
    """The inverse of `d2t`, and the output rows, which vLLM does not select from the target's matrix itself."""
    if (tokens := draft_from(shape, weights).tokens) is None:
        return {}
    return {
        "t2d": torch.zeros(shape.vocab_size, dtype=torch.bool).index_fill_(0, tokens, True),
        "lm_head.weight": _model(source).get_output_embeddings().weight[tokens],
    }


def _model(source: ModelSource) -> Any:
    return source.causal_lm(source.stored_dtype)


def _cast(name: str, weight: Tensor, dtype: str) -> Tensor:
    if not weight.is_floating_point():
        return weight
    cast = weight.detach().to(getattr(torch, dtype), copy=True)  # safetensors refuses tied tensors
    if cast.isinf().any():
        raise UserError(f"The draft's {name} has values too large for {dtype}. Use --dtype bfloat16.")
    return cast


def scales_embedding(source: ModelSource) -> bool:
    """Whether the target's embedding module does more than look up rows, as Gemma's does."""
    return type(meta_causal_lm(source).get_input_embeddings()).forward is not nn.Embedding.forward


def check_layout(layout: str, shape: Architecture) -> None:
    if not (unsupported := _unsupported_part(layout, shape)):
        return
    others = " or ".join(f"--layout {other}" for other in LAYOUTS if not _unsupported_part(other, shape))
    hint = f"Use {others}." if others else "No layout can: train with loss.draft_vocab_size=null to serve this head."
    raise UserError(f"The {layout} layout cannot hold {unsupported}. {hint}")


def command(layout: str, shape: Architecture, target: str, revision: str | None, draft: Path) -> list[str]:
    method = "dspark" if isinstance(shape.head, MarkovHeadSpec) else "dflash"
    pinned = ["--revision", revision] if revision else []
    if layout == "deepspec":
        return ["python", "eval.py", "--target_name_or_path", target, "--draft_name_or_path", str(draft)]
    if layout == "speculators":
        options = {"method": method, "model": str(draft), "num_speculative_tokens": shape.proposals}
        return ["vllm", "serve", target, *pinned, "--speculative-config", json.dumps(options)]
    drafting = ["--speculative-algorithm", method.upper(), "--speculative-draft-model-path", str(draft)]
    return ["python", "-m", "sglang.launch_server", "--model-path", target, *pinned, *drafting]


def _unsupported_part(layout: str, shape: Architecture) -> str | None:
    head = shape.head
    if isinstance(head, GruHeadSpec) and layout != "sglang":
        return "Domino's GRU head"
    if head is None and layout == "deepspec":
        return "DFlash, whose labels DeepSpec would shift by one position"
    if isinstance(head, MarkovHeadSpec) and head.kind != "vanilla" and layout == "speculators":
        return f"the {head.kind} Markov head, as vLLM builds only the vanilla one"
    if shape.draft_vocab_size is not None and layout != "speculators":
        return f"a draft vocabulary (loss.draft_vocab_size={shape.draft_vocab_size})"
    return None
