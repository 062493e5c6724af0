"""What the diagnostics and reports read from a run folder besides their own records. Imports no torch."""

from pathlib import Path
from typing import Any

import yaml

from harness.errors import UserError
from harness.files import read_lines


def read_settings(run: Path) -> dict[str, Any]:
    """A run's `config.yaml` as plain values, with nothing in it resolved. Empty if the run never wrote one."""
    path = run / "config.yaml"
    try:
        settings = yaml.safe_load("".join(read_lines(path))) if path.exists() else {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML ({error}). Restore it from a copy.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} holds no config keys. Restore it from a copy.")
    return settings


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def rank_folders(diag: Path) -> dict[int, Path]:
    named = {folder.name.removeprefix("rank"): folder for folder in diag.glob("rank*") if folder.is_dir()}
    return dict(sorted((int(rank), folder) for rank, folder in named.items() if rank.isdecimal()))
