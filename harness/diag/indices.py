"""`indices.jsonl`: which examples each step trained on."""

from contextlib import closing

from harness.diag.diagnostic import Diagnostic
from harness.engine.observer import StepRecord
from harness.io.files import JsonLines

FORMAT_VERSION = 1


class IndexLog(Diagnostic):
    name = "The index log"

    def start(self) -> None:
        self._lines = self.resources.enter_context(closing(JsonLines(self.context.diag.indices, FORMAT_VERSION)))

    def observe(self, record: StepRecord) -> None:
        fields = f'"step": {record.step}, "epoch": {record.epoch}, "indices": {record.indices}'
        self._lines.write_line(f'{{{fields}, "version": {FORMAT_VERSION}}}')

    def why_no_output(self) -> str | None:
        return None if self.step else "no step was completed."
