"""Rewrites a run's draft in a server's layout, and gives the command that serves it."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.errors import UserError
from harness.io.files import new_folder
from harness.losses.draft.architecture import Architecture, GruHeadSpec, MarkovHeadSpec
from harness.losses.draft.files import check_target, draft_from, read_architecture, read_weights, write_files
from harness.losses.draft.layouts import LAYOUTS, deepspec_config, sglang_config, speculators_config
from harness.models.config import TINY
from harness.models.source import ModelSource, save_pretrained


def export_draft(saved: Path, layout: str, source: ModelSource, num_anchors: int, output: Path) -> list[str]:
    """Returns the command that serves it."""
    shape = read_architecture(saved)
    check_layout(layout, shape)
    check_target(shape, source, str(saved))
    if layout == "speculators" and source.config.model_type == "gpt2":
        raise UserError("speculators finds a target's tensors by Llama's names, not GPT-2's. Use --layout sglang.")
    output = output.expanduser().resolve()
    target, revision = _target_for_servers(source, output)
    with new_folder(output) as folder:
        weights = read_weights(saved)
        if layout == "speculators":
            config = speculators_config(shape, target, source.config.architectures or [])
            weights |= _reduced_vocabulary(shape, weights, source)
        elif layout == "deepspec":
            config, model = deepspec_config(shape, num_anchors), _model(source)
            weights["embed_tokens.weight"] = _copy(model.get_input_embeddings().weight)
            weights["lm_head.weight"] = _copy(model.get_output_embeddings().weight)
        else:
            config = sglang_config(shape, num_anchors)
        write_files(folder, config, weights, target)
        if source.name == TINY:
            _save_tiny_target(source, folder / "target")
        elif source.settings.text_keys:
            source.tokenizer.save_pretrained(folder / "tokenizer")
    return command(layout, shape, target, revision, output) + _tokenizer_option(layout, output / "tokenizer")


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
    source.tokenizer.save_pretrained(folder)


def _reduced_vocabulary(shape: Architecture, weights: dict[str, Tensor], source: ModelSource) -> dict[str, Tensor]:
    """The inverse of `d2t`, and the output rows, which vLLM does not select from the target's matrix itself."""
    if (tokens := draft_from(shape, weights).tokens) is None:
        return {}
    return {
        "t2d": torch.zeros(shape.vocab_size, dtype=torch.bool).index_fill_(0, tokens, True),
        "lm_head.weight": _copy(_model(source).get_output_embeddings().weight[tokens]),
    }


def _model(source: ModelSource) -> Any:
    return source.causal_lm(source.config.dtype or torch.float32)


def _copy(weight: Tensor) -> Tensor:
    return weight.detach().to(torch.float32, copy=True)  # safetensors refuses tied tensors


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
