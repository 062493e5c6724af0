"""`metrics.jsonl`, the record of a run, and the tables and pictures that go with it."""

import json
from collections import deque
from pathlib import Path
from typing import Any

from harness.engine.observer import Observer, StepRecord
from harness.jsonl import JsonLines, read_records

FORMAT_VERSION = 1


def last_row(path: Path) -> dict[str, Any]:
    return next(iter(deque(read_records(path, FORMAT_VERSION), maxlen=1)), {})


class MetricsFile(Observer):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lines = JsonLines(folder / "metrics.jsonl", FORMAT_VERSION)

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
        folder = self._folder / "media" / name.replace("/", "-")
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"step{step}.{suffix}"
