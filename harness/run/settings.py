"""A resolved config as plain containers, and which of its keys a run depends on. Imports no torch."""

import copy
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from harness.data.text.paths import HUB_PREFIX

Plain = dict[str, Any]

# A checkpoint has no meaning without these...
_IDENTITY = ("seed", "loss.", "model.", "data.", "collator.", "loader.")
# ...but these change only where things lie, or speed and memory. Files are compared by their contents instead.
_NO_EFFECT = (
    *("model.name", "model.revision", "model.trust_remote_code"),
    *("data.path", "data.eval_path", "data.cache_dir", "data.workers"),
    *("collator._target_", "collator.max_tokens", "collator.fixed_length", "collator.workers"),
    *("loader.micro_batch_size", "loader.prefetch"),
    *("loss.chunk_size", "loss.activation_checkpointing", "loss.attention", "loss.feature_cache"),
    *("loss.decode_prompts", "loss.decode_tokens"),
)
# A resume may change these, and then trains on to another result.
_COURSE = ("optim.", "train.steps", "train.epochs", "train.precision", "model.name", "data.path", "data.eval_path")
_PATHS = ("data.path", "data.eval_path", "data.cache_dir", "loss.warm_start")
_ABSENT = "absent"


class Change(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (value if isinstance(value, str) else json.dumps(value) for value in self[1:])
        return f"{self.key} ({before} -> {after})"

    @property
    def breaks_checkpoints(self) -> bool:
        return self.key.startswith(_IDENTITY) and self.key not in _NO_EFFECT

    @property
    def changes_the_result(self) -> bool:
        return self.breaks_checkpoints or self.key.startswith(_COURSE)


def changes(
    before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "", *, is_open: bool = False
) -> list[Change]:
    """A key of ours that `before` lacks is no change: it is newer, with the old behaviour as its default."""
    found = []
    is_open |= prefix.endswith("template_args.") or not before.get("_target_", "harness.").startswith("harness.")
    for name in {**before, **after} if is_open else before:
        old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
        if isinstance(old, dict) and isinstance(new, dict):
            found += changes(old, new, f"{prefix}{name}.", is_open=is_open)
        elif old != new:
            found.append(Change(f"{prefix}{name}", old, new))
    return found


def listed(found: Iterable[Change], most: int = 6) -> str:
    words = list(map(str, found))
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def with_absolute_paths(settings: Plain, working_directory: Path, *, local_model: bool) -> Plain:
    anchored = copy.deepcopy(settings)
    for section, _, name in (key.partition(".") for key in [*_PATHS, *["model.name"] * local_model]):
        path = anchored[section].get(name)
        if isinstance(path, str) and not path.startswith((HUB_PREFIX, "~")):
            anchored[section][name] = os.path.normpath(working_directory / path)
    return anchored


def rebased(recorded: Any, base: Any, wanted: Any) -> Any:
    """`recorded`, with whatever differs between `base` and `wanted`, and with keys that are newer than it."""
    if not all(isinstance(each, dict) for each in (recorded, base, wanted)):
        return copy.deepcopy(recorded if base == wanted else wanted)
    kept = {name: value for name, value in recorded.items() if name not in base and name not in wanted}
    return kept | {
        name: rebased(recorded[name], base[name], value) if name in recorded and name in base else copy.deepcopy(value)
        for name, value in wanted.items()
    }
