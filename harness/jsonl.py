"""Append-only JSON Lines, flushed per line so that a killed run keeps its record."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class JsonLines:
    """Every line carries the format's version."""

    def __init__(self, path: Path, version: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a", encoding="utf-8")
        self._version = version

    def write(self, row: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(_strict({**row, "version": self._version})) + "\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
