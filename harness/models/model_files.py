"""The files of an export besides its weights, in a form that transformers 4.57 and 5 both read."""

import copy
import json
import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.errors import UserError
from harness.models.meta_init import meta_causal_lm
from harness.models.probes import MODEL_ERRORS, first_line
from harness.models.source import ModelSource

_PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"]
_VOCABULARY_FILES = ["tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"]  # transformers 5 no longer writes them

Json = dict[str, Any]
log = logging.getLogger(__name__)


def save_configs(source: ModelSource, model: Any, folder: Path, dtype: torch.dtype) -> None:
    """And the model's own code, if it has any."""
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if model._auto_class:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    original = source.optional_json("config.json")
    edit_json(folder / "config.json", lambda saved: with_dtype(_with_older_keys(config, saved, original), dtype))


def save_tokenizer(source: ModelSource, tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", _older_tokenizer_config)
    is_nested = source.config is not source.whole_config
    for name in _PROCESSOR_FILES * is_nested + _VOCABULARY_FILES * (not source.settings.tokenizer):
        if path := source.optional_file(name):
            shutil.copyfile(path, folder / name)


def check_saving(source: ModelSource, model: Any, tokenizer: Any) -> None:
    """Writes these files once and discards them, so that what would fail after the last step fails before the first."""
    if source.new_rows:
        stated = meta_causal_lm(source).state_dict()
        if odd := [name for name, each in model.state_dict().items() if stated.get(name, each).shape != each.shape]:
            raise UserError(
                f"{' and '.join(source.settings.text_keys)} would add tokens to {source.name}, whose {odd[0]} also has "
                "a row for each token. Use tokens that its vocabulary already has."
            )
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        try:
            save_configs(source, model, Path(folder), source.stored_dtype)
            save_tokenizer(source, tokenizer, Path(folder))
        except MODEL_ERRORS as error:
            raise UserError(
                f"{source.name} could be trained, but transformers would not save it: {first_line(error)}. "
                "Fix its config files in a local copy, and name that."
            ) from error


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def with_dtype(config: Json, dtype: torch.dtype) -> Json:
    """Servers take their dtype from here, and make float16 of float32."""
    name = dtype_name(dtype)
    parts = {key: with_dtype(part, dtype) for key, part in config.items() if _is_model_config(part)}
    return config | parts | {"dtype": name, "torch_dtype": name}


def edit_json(path: Path, edit: Callable[[Json], Json]) -> None:
    """transformers 5 writes infinity as {"__float__": "Infinity"}. It is written back bare, which any version reads."""
    edited = edit(
        json.loads(
            path.read_bytes(), object_hook=lambda item: float(item["__float__"]) if "__float__" in item else item
        )
    )
    path.write_text(json.dumps(edited, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _is_model_config(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("model_type"))


def _with_older_keys(config: Any, saved: Json, original: Json) -> Json:
    """transformers 5 renames keys as it reads them. An older version would silently use its defaults for them."""
    kept = {key: value for key, value in original.items() if key != "quantization_config"}
    older = _older_rope_keys(saved.get("rope_parameters") or {}) | kept
    before, added = type(config).from_dict(copy.deepcopy(saved)).to_dict(), Json()
    for key, value in older.items():  # in a few families that only transformers 5 has, an older key changes the model
        if key not in saved and _reads_as(before, type(config), saved | added | {key: value}):
            added[key] = value
    parts = {
        key: _with_older_keys(getattr(config, key), saved[key], original.get(key) or {})
        for key in config.sub_configs
        if saved.get(key)
    }
    return saved | added | parts


def _reads_as(expected: Json, config_class: Any, content: Json) -> bool:
    try:
        found = config_class.from_dict(copy.deepcopy(content)).to_dict()
    except MODEL_ERRORS as error:
        log.info("A key is left out of the export's config.json, since transformers refuses it: %s", error)
        return False
    return all(found.get(key) == value for key, value in expected.items())


def _older_rope_keys(rope: Json) -> Json:
    if "full_attention" in rope:  # one set for each kind of layer
        local = (rope.get("sliding_attention") or {}).get("rope_theta")
        return _older_rope_keys(rope["full_attention"] or {}) | ({"rope_local_base_freq": local} if local else {})
    if "rope_theta" not in rope:
        return {}
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    keys = {"rope_theta": rope["rope_theta"], "rope_scaling": None if scaling == {"rope_type": "default"} else scaling}
    if share := rope.get("partial_rotary_factor"):
        keys |= {"partial_rotary_factor": share, "rotary_pct": share}
    return keys


def _older_tokenizer_config(saved: Json) -> Json:
    if saved.get("tokenizer_class") == "TokenizersBackend":
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(saved.get("extra_special_tokens"), list):
        saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
    return saved
