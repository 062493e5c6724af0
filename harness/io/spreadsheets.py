"""CSV files that a spreadsheet opens as they are meant."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
        csv.writer(file).writerows([_escape_formula(cell) for cell in row] for row in (columns, *rows))


def _escape_formula(cell: Any) -> Any:
    """Escape text such as `+loss.beta=1`, which a spreadsheet would read as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
