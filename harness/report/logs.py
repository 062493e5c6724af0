"""Each rank's log file.

Warnings, and records with `extra={"show": True}`, also reach the terminal, so log a message that applies to
all ranks from rank 0 only.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.config.redact import redact


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Errors are printed by the rank that failed first. Look sys.stderr up each time: the progress bar replaces it.
        if record.levelno == logging.WARNING:
            print(f"Warning: {self.format(record)}", file=sys.stderr, flush=True)
        elif getattr(record, "show", False):
            print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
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
