"""Keeps credentials out of what a run records: its config, command, diff and errors."""

import os
import re
from typing import Any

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
