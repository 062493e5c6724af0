"""Results as plain values, so that a loss or a diagnostic need not know where they are shown."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = list[dict[str, Any]]  # rows with the same keys


@dataclass
class Findings:
    numbers: dict[str, float] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    pictures: dict[str, NDArray[np.uint8]] = field(default_factory=dict)  # each [height, width, 3]
    pages: dict[str, Path] = field(default_factory=dict)  # self-contained HTML files, for W&B
    notes: list[str] = field(default_factory=list)  # for the console
    alerts: list[str] = field(default_factory=list)  # for the console and W&B; the first line is the title

    def include(self, other: "Findings", prefix: str) -> None:
        self.numbers |= {prefix + name: value for name, value in other.numbers.items()}
        self.tables |= {prefix + name: table for name, table in other.tables.items()}
        self.pictures |= {prefix + name: picture for name, picture in other.pictures.items()}
        self.pages |= {prefix + name: page for name, page in other.pages.items()}
        self.notes += other.notes
        self.alerts += other.alerts
