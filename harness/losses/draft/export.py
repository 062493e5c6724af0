"""Rewrites a run's draft in a server's layout, and gives the command that serves it."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import UserError
from harness.io.files import new_folder
from harness.losses.draft.architecture import Architecture, Eagle3Spec
from harness.losses.draft.files import (
    check_target,
    dtype_name,
    read_architecture,
    read_weights,
    write_files,
)
from harness.losses.draft.layouts import (
    EAGLE3_LAYER,
    LAYOUTS,
    deepspec_config,
    method_name,
    sglang_config,
    speculators_config,
)
from harness.losses.draft.servers import unsupported_part
from harness.models.config import TINY
from harness.models.meta_init import meta_causal_lm
from harness.models.model_files import save_tokenizer
from harness.models.source import ModelSource, save_pretrained
from harness.terminal import command_line


def convert_draft(
    saved: Path, layout: str, source: ModelSource, num_anchors: int | None, output: Path, dtype: str | None
) -> str:
    """Returns what to tell the user."""
    command = command_line(*export_draft(saved, layout, source, num_anchors, output, dtype))
    if layout == "deepspec":
        ignored = " and ".join(source.settings.text_keys)
        caveat = f"\n\nIt uses the target's own tokeniser and template, not {ignored}." if ignored else ""
        return f"Wrote {output}. Evaluate it from DeepSpec's repository with:\n\n  {command}{caveat}"
    message, method = f"Wrote {output}. Serve it with:\n\n  {command}", method_name(read_architecture(saved, source))
    if method == "domino":
        message += "\n\nSGLang may not apply Domino's head. Compare its accepted length with that of `harness decode`."
    if method == "dspark" and layout == "sglang" and scales_embedding(source):
        message += (
            "\n\nSGLang may give DSpark this target's scaled embeddings, though it was trained on the plain rows. "
            "Compare its accepted length with that of `harness decode`, or use --layout speculators."
        )
    return message


def export_draft(
    saved: Path, layout: str, source: ModelSource, num_anchors: int | None, output: Path, dtype: str | None = None
) -> list[str]:
    """Writes it in `dtype`, or else in the target's. Returns the command that serves it."""
    target_dtype = dtype_name(source.stored_dtype)
    dtype = dtype or target_dtype
    shape = read_architecture(saved, source)
    check_layout(layout, shape)
    check_target(shape, source, str(saved))
    if layout == "speculators" and not any("embed_tokens." in name for name in meta_causal_lm(source).state_dict()):
        raise UserError(
            f"speculators finds a target's tensors by Llama's names, which {source.name} lacks. Use --layout sglang."
        )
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
            config = sglang_config(shape, num_anchors, dtype)
            if isinstance(shape.head, Eagle3Spec):  # its readers expect both, also with the full vocabulary
                weights |= _vocabulary_maps(shape, weights)
        write_files(
            folder, config, shape, {name: _cast(name, weight, dtype) for name, weight in weights.items()}, target
        )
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


def _speculators_weights(shape: Architecture, weights: dict[str, Tensor], source: ModelSource) -> dict[str, Tensor]:
    maps = _vocabulary_maps(shape, weights) if shape.draft_vocab_size else {}
    if isinstance(shape.head, Eagle3Spec):  # without the embedding, speculators silently has a wrong one
        renamed = {name.replace(EAGLE3_LAYER["sglang"], EAGLE3_LAYER["speculators"]): weights[name] for name in weights}
        return renamed | maps | {"embed_tokens.weight": _model(source).get_input_embeddings().weight}
    if maps:  # vLLM does not select the rows from the target's matrix itself
        maps["lm_head.weight"] = _model(source).get_output_embeddings().weight[maps["t2d"]]
    return weights | maps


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


def scales_embedding(source: ModelSource) -> bool:
    """Whether the target's embedding module does more than look up rows, as Gemma's does."""
    return type(meta_causal_lm(source).get_input_embeddings()).forward is not nn.Embedding.forward


def check_layout(layout: str, shape: Architecture) -> None:
    if not (unsupported := unsupported_part(layout, shape)):
        return
    others = " or ".join(f"--layout {other}" for other in LAYOUTS if not unsupported_part(other, shape))
    hint = f"Use {others}." if others else "No other layout can hold this draft either."
    raise UserError(f"The {layout} layout cannot hold {unsupported}. {hint}")


def command(layout: str, shape: Architecture, target: str, revision: str | None, draft: Path) -> list[str]:
    method = {"dspark": "dspark", "eagle3": "eagle3"}.get(method_name(shape), "dflash")
    pinned = ["--revision", revision] if revision else []
    if layout == "deepspec":
        return ["python", "eval.py", "--target_name_or_path", target, "--draft_name_or_path", str(draft)]
    if layout == "speculators":
        options = {"method": method, "model": str(draft), "num_speculative_tokens": shape.proposals}
        return ["vllm", "serve", target, *pinned, "--speculative-config", json.dumps(options)]
    drafting = ["--speculative-algorithm", method.upper(), "--speculative-draft-model-path", str(draft)]
    return ["python", "-m", "sglang.launch_server", "--model-path", target, *pinned, *drafting]
