"""Writes each rank's log, and each step's numbers, alerts, tables and pictures to the run's folder."""

import io
import json
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from harness.engine.observer import Observer, StepRecord
from harness.io.files import JsonLines, out_of_space, write_with_room
from harness.io.run_folder import FORMAT_VERSION, RunFolder
from harness.redaction import redact
from harness.terminal import for_display, send_overflow_to, show_warnings


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_display(super().format(record))


class _LogFile(logging.FileHandler):
    """A full disk is reported once, by a write that the run cannot do without."""

    def close(self) -> None:
        try:
            super().close()
        except OSError as error:
            if not out_of_space(error):
                raise


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Warnings, and records with `extra={"show": True}`, also reach the terminal: log shared ones on rank 0 only."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = _LogFile(path, encoding="utf-8")
    file.setFormatter(_RedactingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    send_overflow_to(path)  # beyond this context, for the closing summary
    show_warnings()
    logging.getLogger("harness").setLevel(logging.INFO)
    root = logging.getLogger()
    root.addHandler(file)
    try:
        yield
    finally:
        root.removeHandler(file)
        file.close()


class MetricsFile(Observer):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._lines = JsonLines(folder.metrics, FORMAT_VERSION)

    def on_step(self, record: StepRecord) -> None:
        if record.numbers:
            self._lines.write({"step": record.step, **record.numbers})
        if record.alerts:
            with closing(JsonLines(self._folder.alerts, FORMAT_VERSION)) as alerts:
                for alert in record.alerts:
                    alerts.write({"step": record.step, "text": alert})
        for name, rows in record.tables.items():
            self._save(
                name, record.step, "json", json.dumps(redact({"version": FORMAT_VERSION, "rows": rows})).encode()
            )
        for name, pixels in record.pictures.items():
            from PIL import Image

            Image.fromarray(pixels).save(picture := io.BytesIO(), "png")
            self._save(name, record.step, "png", picture.getvalue())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._lines.close()

    def _save(self, name: str, step: int, suffix: str, content: bytes) -> None:
        path = self._folder.media_file(name, step, suffix)
        write_with_room(lambda: path.parent.mkdir(parents=True, exist_ok=True))
        write_with_room(lambda: path.write_bytes(content))
