"""All that Lockstep prints goes through here: as plain text, without secrets, and without stopping a run."""

import io
import json
import logging
import os
import select
import shlex
import sys
from pathlib import Path
from typing import Any

from harness.redaction import redact

_STALL_SECONDS = 5.0


def printable(text: str) -> str:
    """Escapes what a terminal would interpret in a user's text."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def for_display(text: str) -> str:
    return printable(redact(text))


def say(text: str) -> None:
    """A message, on standard error."""
    print(for_display(text), file=sys.stderr, flush=True)


def show(*lines: str) -> None:
    """A command's result, on standard output. Nothing is hidden, since it may show how a user's data is read."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable("\n".join(lines)).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def show_json(value: Any) -> None:
    show(json.dumps(value, default=str))


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Errors are printed by the rank that failed first.
        if record.levelno == logging.WARNING:
            say(f"Warning: {self.format(record)}")
        elif getattr(record, "show", False):
            say(self.format(record))


def show_warnings() -> None:
    """From now on, print the warnings that Lockstep logs."""
    logger = logging.getLogger("harness")
    if not any(isinstance(handler, _TerminalHandler) for handler in logger.handlers):
        logger.addHandler(_TerminalHandler())


def shown_path(path: Path) -> str:
    """Relative to the working directory where it can be, and never such that it reads as an option or as `~user`."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f"./{text}" if text.startswith(("-", "~")) else text


def command_line(*words: str | Path) -> str:
    """A command for the user to paste. An override's value must be quoted for Hydra first, by `as_override`."""
    return " ".join(_quoted(shown_path(word) if isinstance(word, Path) else word) for word in words)


def _quoted(word: str) -> str:
    if "'" in word and word.isprintable() and not set(word) & set('"$`\\!'):
        return f'"{word}"'  # around Hydra's own quotes, which `shlex` would make unreadable
    return pasteable(shlex.quote(word))


def pasteable(command: str) -> str:
    """Spells the characters that cannot be printed as the shell's own escapes. `command` is quoted by `shlex`."""

    def escaped(char: str) -> str:
        return "'$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(char)) + "''"

    return "".join(char if char.isprintable() else escaped(char) for char in command)


class _GuardedOutput(io.RawIOBase):
    """A standard stream that neither raises nor blocks. What its reader does not take goes to `overflow`."""

    overflow = Path(os.devnull)

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._is_lost, self._is_stalled = descriptor, False, False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        if not self._is_lost:
            try:
                _, ready, _ = select.select([], [self._descriptor], [], 0 if self._is_stalled else _STALL_SECONDS)
                self._is_stalled = not ready  # as after Ctrl-S, or into a pager
                if ready:
                    return os.write(self._descriptor, data[: select.PIPE_BUF])  # more could block
            except OSError:  # a closed pipe, a terminal that hung up, or a full disk
                self._is_lost = True
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._descriptor)  # for native code and child processes
        try:
            with self.overflow.open("a", encoding="utf-8") as file:
                file.write(for_display(bytes(data).decode(errors="replace")))
        except OSError:  # there is nowhere left to report this
            _GuardedOutput.overflow = Path(os.devnull)
        return len(data)


def guard_output() -> None:
    """For a process that must outlive its terminal. A stream that the caller has replaced is left alone."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            raw = io.BufferedWriter(_GuardedOutput(stream.fileno()))
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True))


def send_overflow_to(path: Path) -> None:
    _GuardedOutput.overflow = path
