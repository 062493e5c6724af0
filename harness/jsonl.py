"""Append-only JSON Lines, flushed per line so that a killed run keeps its record."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.files import of_version, read_lines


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


def read_records(path: Path, version: int = 1) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines file, if it exists. A last line that a kill cut short is left out."""
    if not path.exists():
        return
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            if not line.endswith("\n"):
                return
            raise UserError(f"{path}, line {number}, is not JSON. Mend or delete that line.") from None
        yield of_version(record, version, f"{path}, line {number},")


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
