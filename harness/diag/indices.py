"""`indices.jsonl`: which examples each step trained on."""

from pathlib import Path

from harness.engine.observer import Observer, StepRecord
from harness.jsonl import JsonLines

FORMAT_VERSION = 1


class IndexLog(Observer):
    def __init__(self, path: Path) -> None:
        self._lines = JsonLines(path, FORMAT_VERSION)

    def on_step(self, record: StepRecord) -> None:
        if record.step:
            self._lines.write({"step": record.step, "epoch": record.epoch, "indices": record.indices})

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._lines.close()
