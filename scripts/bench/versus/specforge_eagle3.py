"""SpecForge's EAGLE-3 objective, without the packages that it needs only on GPUs."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from torch import Tensor


def load_objective(folder: Path, embedding: Tensor, steps: int) -> Any:
    """For an export in the sglang layout. Call it with `shifted` inputs; its first result lists each step's loss."""
    absent = ["yunchang", *(f"yunchang.{name}" for name in ("globals", "comm", "kernels"))]
    absent += [] if find_spec("triton") else ["triton", "triton.language"]
    # These look for Triton as they load, and must not find the stand-in.
    for name in ("torch._inductor.compile_fx", "transformers.models.llama.modeling_llama"):
        import_module(name)
    sys.modules.update(dict.fromkeys(absent, MagicMock()))
    from specforge.algorithms.eagle3 import model
    from specforge.core import loss
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    for name in absent:
        del sys.modules[name]
    if not embedding.is_cuda:  # its own loss is a Triton kernel, and this is its reference
        model.LogSoftmaxLoss.apply = loss._compute_loss
    draft, report = LlamaForCausalLMEagle3.from_pretrained(folder, output_loading_info=True)
    assert (set(report["missing_keys"]), set(report["unexpected_keys"])) == ({"embed_tokens.weight"}, set()), report
    draft.embed_tokens.weight.data = embedding.detach()
    draft.embed_tokens.requires_grad_(False)
    for module in draft.modules():  # transformers 5 leaves buffers that are not in the file uninitialised
        if hasattr(module, "_init_rope"):
            module._init_rope()
    return model.OnlineEagle3Model(draft.float().to(embedding.device).train(), length=steps, attention_backend="sdpa")


def shifted(rows: Tensor, by: int) -> Tensor:
    """[1, tokens, ...]: moved towards the start, with zeros at the end."""
    moved = rows.roll(-by, dims=0)
    moved[len(moved) - by :] = 0
    return moved[None]
