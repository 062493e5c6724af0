"""Loads a run folder for the report. An unreadable file drops only its own section of the page."""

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
from harness.report.page.charts import Curve, Metrics

_SKEWED_BY_TRACING = ("time/", "throughput/")


@dataclass
class Problems:
    """Collects a message for each file that could not be read."""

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
            self.found.append(f"{path} is damaged ({type(error).__name__}: {error}). Restore it.")

    def read(self, path: Path, reader: Callable[[], Any], default: Any) -> Any:
        with self.reading(path):
            return reader()
        return default


class RunData:
    def __init__(self, folder: RunFolder, only: set[str] | None = None) -> None:
        """`only` names the metrics to read."""
        self.folder, self.problems = folder, Problems()
        self.metadata = folder.read_metadata()
        self.settings: dict[str, Any] = flattened(self.problems.read(folder.config, folder.read_settings, {}))
        self.metrics = read_curves(folder, self.problems, only)

    @property
    def step(self) -> int:
        """The last recorded step."""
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
    """Reads the metrics up to the first unreadable line. Non-finite values become NaN."""
    columns: defaultdict[str, tuple[array[float], array[float]]] = defaultdict(lambda: (array("d"), array("d")))
    with problems.reading(folder.metrics):
        for row in folder.read_metrics():
            step, traced = float(row.pop("step")), row.pop("time/traced", False)
            for name in row if only is None else only.intersection(row):
                if name != "version" and not (traced and name.startswith(_SKEWED_BY_TRACING)):
                    steps, values = columns[name]
                    values.append(np.nan if row[name] is None else row[name])
                    steps.append(step)
    return {name: Curve(np.array(steps), np.array(values)) for name, (steps, values) in columns.items() if steps}
