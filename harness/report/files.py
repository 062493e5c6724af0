"""Writes each rank's log, each step's numbers to `metrics.jsonl`, and its tables and pictures to `media/`."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.config.record import redact
from harness.engine.observer import Observer, StepRecord
from harness.errors import printable
from harness.io.files import JsonLines
from harness.io.run_folder import FORMAT_VERSION, RunFolder


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Errors are printed by the rank that failed first. Look sys.stderr up each time: the progress bar replaces it.
        if record.levelno == logging.WARNING:
            print(f"Warning: {self.format(record)}", file=sys.stderr, flush=True)
        elif getattr(record, "show", False):
            print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Warnings, and records with `extra={"show": True}`, also reach the terminal: log shared ones on rank 0 only."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file, terminal = logging.FileHandler(path, encoding="utf-8"), _TerminalHandler()
    file.setFormatter(_RedactingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    terminal.setFormatter(_RedactingFormatter("%(message)s"))
    ours, root = logging.getLogger("harness"), logging.getLogger()
    ours.setLevel(logging.INFO)
    ours.addHandler(terminal)
    root.addHandler(file)
    try:
        yield
    finally:
        ours.removeHandler(terminal)
        root.removeHandler(file)
        file.close()


class MetricsFile(Observer):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._lines = JsonLines(folder.metrics, FORMAT_VERSION)

    def on_step(self, record: StepRecord) -> None:
        if record.numbers:
            self._lines.write({"step": record.step, **record.numbers})
        for name, rows in record.tables.items():
            table = {"version": FORMAT_VERSION, "rows": rows}
            self._media(name, record.step, "json").write_text(json.dumps(table), encoding="utf-8")
        for name, pixels in record.pictures.items():
            from PIL import Image

            Image.fromarray(pixels).save(self._media(name, record.step, "png"))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._lines.close()

    def _media(self, name: str, step: int, suffix: str) -> Path:
        path = self._folder.media_file(name, step, suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
