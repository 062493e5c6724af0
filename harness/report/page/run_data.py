"""What a run left in its folder. A file that cannot be read costs its own section of a page, never the page."""

import json
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from harness.config.record import flattened
from harness.errors import UserError
from harness.io.run_folder import RunFolder
from harness.report.page.charts import Curve

Metrics = dict[str, Curve]

_SPOILED_BY_TRACING = ("time/", "throughput/")


@dataclass
class Problems:
    """Collects what could not be read, to be shown."""

    found: list[str] = field(default_factory=list)

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.found.append(str(error))
        except OSError as error:
            self.found.append(f"{error.filename or path}: {error.strerror}.")
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            self.found.append(f"{path} is not as Lockstep wrote it ({type(error).__name__}: {error}). Restore it.")

    def read(self, path: Path, reader: Callable[[], Any], otherwise: Any) -> Any:
        with self.reading(path):
            return reader()
        return otherwise


class RunData:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.problems = folder, Problems()
        self.metadata = folder.read_metadata()
        self.settings: dict[str, Any] = flattened(self.problems.read(folder.config, folder.read_settings, {}))
        self.metrics = read_curves(folder, self.problems)

    @property
    def step(self) -> int:
        """The last that was recorded."""
        return max((int(curve.x[-1]) for curve in self.metrics.values()), default=0)

    def last(self, name: str) -> float | None:
        return float(self.metrics[name].y[-1]) if name in self.metrics else None

    def total(self, name: str) -> float | None:
        return float(np.nansum(self.metrics[name].y)) if name in self.metrics else None

    def median(self, name: str) -> float | None:
        return float(np.nanmedian(self.metrics[name].y)) if name in self.metrics else None

    def latest_media(self, suffix: str) -> dict[str, tuple[int, Path]]:
        """Each table's or picture's last step and file."""
        files = sorted(self.folder.media_files(), key=lambda file: (file[1].parent.name, file[0]))
        return {path.parent.name: (step, path) for step, path in files if path.suffix == f".{suffix}"}


def read_curves(folder: RunFolder, problems: Problems, only: set[str] | None = None) -> Metrics:
    """Up to the first line that cannot be read. A value that was not finite is NaN."""
    columns: defaultdict[str, tuple[array[float], array[float]]] = defaultdict(lambda: (array("d"), array("d")))
    with problems.reading(folder.metrics):
        for row in folder.read_metrics():
            step, traced = float(row.pop("step")), row.pop("time/traced", False)
            for name in row if only is None else only.intersection(row):
                if name != "version" and not (traced and name.startswith(_SPOILED_BY_TRACING)):
                    steps, values = columns[name]
                    values.append(np.nan if row[name] is None else row[name])
                    steps.append(step)
    return {name: Curve(np.array(steps), np.array(values)) for name, (steps, values) in columns.items() if steps}


def as_setting(value: Any) -> str:
    """As an override would spell it."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
