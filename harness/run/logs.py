"""Each rank's log file. Warnings also go to the terminal, so code that warns for all ranks does so on rank 0."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.run.redact import redact


class _Redacted(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:  # errors are printed by the rank that failed first, and only by it
            print(self.format(record), file=sys.stderr, flush=True)  # looked up late: the progress bar redirects it


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    file, terminal = logging.FileHandler(path, encoding="utf-8"), _Terminal()
    file.setFormatter(_Redacted("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    terminal.setFormatter(_Redacted("Warning: %(message)s"))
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
