"""Recorded configs as plain containers: comparing two, applying overrides to an old one, and hiding credentials."""

import copy
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from harness.config.targets import TARGET

Settings = dict[str, Any]  # a resolved config, as config.yaml holds it

_ABSENT = "absent"
_MOST_LISTED = 6


class ConfigChange(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (value if isinstance(value, str) else json.dumps(value) for value in self[1:])
        return f"{self.key} ({before} -> {after})"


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
        elif old != new:
            changes.append(ConfigChange(f"{prefix}{name}", old, new))
    return changes


def list_changes(changes: Iterable[ConfigChange]) -> str:
    words = list(map(str, changes))
    more = f" and {len(words) - _MOST_LISTED} more" if len(words) > _MOST_LISTED else ""
    return ", ".join(words[:_MOST_LISTED]) + more


def rebase(recorded: Any, base: Any, wanted: Any) -> Any:
    """A three-way merge: `recorded`, with what differs between `base` and `wanted`, and with keys added since."""
    if not all(isinstance(each, dict) for each in (recorded, base, wanted)):
        return copy.deepcopy(recorded if base == wanted else wanted)
    kept = {name: value for name, value in recorded.items() if name not in base and name not in wanted}
    return kept | {
        name: rebase(recorded[name], base[name], value) if name in recorded and name in base else copy.deepcopy(value)
        for name, value in wanted.items()
    }


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


HIDDEN = "REDACTED"

# "token" alone would also match harmless keys, such as mask_token_id and max_tokens.
_SECRET_NAME = (
    r"(?:api_?key|access_?key|private_?key|secret(?:_?key)?|passw(?:or)?d|(?:hf|hub|auth|access|api|github)_?token)"
)
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(?:_|$)", re.IGNORECASE)
_SHORTEST_SECRET = 8
_SHAPES = [
    re.compile(
        rf"(?P<keep>{_SECRET_NAME}[\"'\]]{{0,2}} ?[:=] ?[\"']?)[\w+/=.~!@#%^&*-]{{{_SHORTEST_SECRET},}}+(?![(\[])",
        re.IGNORECASE,
    ),
    re.compile(r"(?P<keep>://)[^/\s@]{1,256}(?=@)"),  # user:password@host
    re.compile(
        r"(?P<keep>\b)(?:hf_[A-Za-z0-9]{30,}|(?:wandb_v1_|sk-|gh[pousr]_|github_pat_)[\w-]{20,}|AKIA[A-Z0-9]{16})"
    ),
    re.compile(r"(?P<keep>-----BEGIN [A-Z ]*PRIVATE KEY-----).*?(?=-----END|\Z)", re.DOTALL),
]


def redact(value: Any) -> Any:
    """Hide the values of secret-looking variables and keys, and whatever has the shape of a well-known token."""
    if isinstance(value, dict):
        return {key: HIDDEN if _is_secret_entry(key, item) else redact(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(secret) >= _SHORTEST_SECRET and not secret.startswith("/"):
            value = value.replace(secret, HIDDEN)
    for shape in _SHAPES:
        value = shape.sub(rf"\g<keep>{HIDDEN}", value)
    return value


def _is_secret_entry(key: Any, value: Any) -> bool:
    return isinstance(value, str) and re.search(f"{_SECRET_NAME}$", str(key), re.IGNORECASE) is not None
