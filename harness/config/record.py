"""Recorded configs as plain containers: comparing two, and applying overrides to an old one."""

import copy
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, reduce
from typing import Any, NamedTuple

import yaml

from harness.config.targets import TARGET
from harness.errors import listed
from harness.redaction import could_be, redact

Settings = dict[str, Any]  # a resolved config, as config.yaml holds it

_ABSENT = "absent"
_MAX_LISTED = 6


def as_setting(value: Any) -> str:
    """A config value as it would be written in an override."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


class ConfigChange(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key} ({as_setting(self.before)} -> {as_setting(self.after)})"


def diff_settings(
    before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "", *, user_keys: bool = False
) -> list[ConfigChange]:
    """A built-in key that `before` lacks is no change: it was added later, with the old behaviour as its default."""
    changes = []
    user_keys |= prefix.endswith(("template_args.", "data.mix.", "data.eval_sets.")) or "." in before.get(TARGET, "")
    for name in {**before, **after} if user_keys else before:
        old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
        if isinstance(old, dict) and isinstance(new, dict):
            changes += diff_settings(old, new, f"{prefix}{name}.", user_keys=user_keys)
        elif not could_be(old, new):
            changes.append(ConfigChange(f"{prefix}{name}", *(redact({name: each})[name] for each in (old, new))))
    return changes


def list_changes(changes: Iterable[ConfigChange]) -> str:
    return listed(map(str, changes), _MAX_LISTED)


def rebase(recorded: Any, base: Any, wanted: Any) -> Any:
    """A three-way merge: `recorded`, with what differs between `base` and `wanted`, and with keys added since."""
    if not all(isinstance(each, dict) for each in (recorded, base, wanted)):
        return copy.deepcopy(recorded if base == wanted else wanted)
    kept = {name: value for name, value in recorded.items() if name not in base and name not in wanted}
    return kept | {
        name: rebase(recorded[name], base[name], value) if name in recorded and name in base else copy.deepcopy(value)
        for name, value in wanted.items()
    }


def copy_value(key: str, source: Settings, target: Settings) -> None:
    *sections, name = key.split(".")
    with suppress(KeyError, TypeError):  # a config group, or one of Hydra's own keys
        value = reduce(dict.__getitem__, sections, source)[name]
        if not isinstance(value, dict):
            reduce(dict.__getitem__, sections, target)[name] = value


def choice_keys(key: str) -> list[str]:
    """Where a config may record what was chosen for `key`, which is a plain key or a config group."""
    return [key, *(f"{key}.{name}" for name in ("name", "kind", TARGET))]


def load_yaml(text: str) -> Any:
    """As OmegaConf reads it, for which 1e-3 is a number and a date is text, but twenty times as fast."""
    return yaml.load(text, _yaml_loader())


@cache
def _yaml_loader() -> Any:
    from omegaconf._utils import get_yaml_loader  # not at the top, since a `StragglerWatch` needs no config

    rules = {"yaml_implicit_resolvers": get_yaml_loader().yaml_implicit_resolvers}
    return type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), rules)


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat
