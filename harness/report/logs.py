"""Each rank's log file.

Warnings, and records with `extra={"show": True}`, also reach the terminal, so code that speaks for all ranks
does so on rank 0 only.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.config.redact import redact


class _Redacted(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Not errors: the rank that failed first prints its own. The progress bar redirects sys.stderr.
        if record.levelno == logging.WARNING:
            print(f"Warning: {self.format(record)}", file=sys.stderr, flush=True)
        elif getattr(record, "show", False):
            print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    file, terminal = logging.FileHandler(path, encoding="utf-8"), _Terminal()
    file.setFormatter(_Redacted("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    terminal.setFormatter(_Redacted("%(message)s"))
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
