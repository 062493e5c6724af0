"""Writes each step's numbers to `metrics.jsonl`, and its tables and pictures to `media/`."""

import json
from pathlib import Path

from harness.engine.observer import Observer, StepRecord
from harness.io.files import JsonLines
from harness.io.run_folder import FORMAT_VERSION, RunFolder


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
