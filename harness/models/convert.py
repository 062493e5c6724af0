"""Makes one export from another: an adapter merged into its model, or the same weights in another dtype."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.models.model_files import edit_json, with_dtype
from harness.models.safetensors_files import INDEX, StoredTensor, list_tensors, write_safetensors
from harness.models.saving import export_model
from harness.models.source import ModelSource


def merge_adapter(base: ModelSource, adapter: Path, folder: Path, dtype: torch.dtype | None) -> None:
    """The model is whole in this process's memory meanwhile."""
    from peft import PeftModel
    from transformers import AutoTokenizer, GenerationConfig

    # In float32 if the dtype changes, so that each sum is rounded once.
    model = base.causal_lm(base.stored_dtype if dtype in (None, base.stored_dtype) else torch.float32, whole=True)
    model = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu").merge_and_unload()
    model.generation_config = GenerationConfig.from_pretrained(adapter)
    model.config.eos_token_id = model.generation_config.eos_token_id
    tokenizer = AutoTokenizer.from_pretrained(adapter, trust_remote_code=base.settings.trust_remote_code)
    export_model(base, model, model.state_dict(), tokenizer, folder, dtype)


def change_dtype(saved: Path, folder: Path, dtype: torch.dtype) -> bool:
    """Returns whether any tensor was widened, which adds no precision."""
    shutil.copytree(saved, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    widened, sizes = False, dict[Path, int]()
    for path in sorted(saved.rglob("*.safetensors")):
        stored = list_tensors(path)
        kept = _kept_in_float32(path.parent, stored)
        like = {
            name: each.read().to("meta", dtype if each.dtype and name not in kept else None)
            for name, each in stored.items()
        }
        target = folder / path.relative_to(saved)
        write_safetensors(target, like, ((name, each.read()) for name, each in stored.items()))
        widened |= any(each.dtype and each.dtype.itemsize < dtype.itemsize for each in stored.values())
        sizes[target.parent] = sizes.get(target.parent, 0) + sum(tensor.nbytes for tensor in like.values())
    for place, size in sizes.items():
        if (place / "config.json").is_file():
            edit_json(place / "config.json", partial(with_dtype, dtype=dtype))
        if (place / INDEX).is_file():
            edit_json(place / INDEX, partial(_with_total_size, size))
    return widened


def _kept_in_float32(folder: Path, stored: dict[str, StoredTensor]) -> set[str]:
    """Such as a router's bias: by the model's class, or by a file that is otherwise in half precision."""
    import transformers

    wide = {name for name, each in stored.items() if each.dtype == torch.float32}
    if any(each.dtype and name not in wide for name, each in stored.items()):
        return wide
    config = json.loads(path.read_bytes()) if (path := folder / "config.json").is_file() else {}
    classes = (getattr(transformers, name, None) for name in config.get("architectures", ()))
    parts = [part for each in classes for part in getattr(each, "_keep_in_fp32_modules_strict", None) or ()]
    return {name for name in wide if any(part in name for part in parts)}


def _with_total_size(size: int, index: dict[str, Any]) -> dict[str, Any]:
    return index | {"metadata": index["metadata"] | {"total_size": size}}
