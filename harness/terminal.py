"""All that Lockstep prints goes through here: as plain text, without secrets, and without stopping a run."""

import io
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.redaction import redact
from harness.timeouts import CallThread, completes_within

_STALL_SECONDS = 5.0
_STYLE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\r")
_shell_directories: list[Path] = []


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
    try:
        print(printable("\n".join(lines)).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as in `| head`; the command still does the rest of its work
        _discard(sys.stdout.fileno())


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
    base = _shell_directories[-1] if _shell_directories else Path.cwd()
    text = str(path.relative_to(base) if path.is_relative_to(base) else path)
    return f"./{text}" if text.startswith(("-", "~")) else text


@contextmanager
def paths_shown_from(directory: Path) -> Iterator[None]:
    """For a job that has left the directory in which the user's shell is."""
    _shell_directories.append(directory)
    try:
        yield
    finally:
        _shell_directories.pop()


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
        self._descriptor, self._is_lost = descriptor, False
        self._writer, self._process = CallThread("output"), os.getpid()
        self._last: Future[int] | None = None

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        content = bytes(data)
        is_stalled = self._last is not None and not self._last.done()  # as after Ctrl-S, or into a pager
        if os.getpid() != self._process or sys.is_finalizing():  # the thread does not run then
            return len(content) if is_stalled else os.write(self._descriptor, content)
        if not (self._is_lost or is_stalled):
            self._last = self._writer.submit(lambda: os.write(self._descriptor, content))
            try:
                if completes_within(self._last, _STALL_SECONDS):
                    return self._last.result()
            except BlockingIOError:  # another process has made the stream non-blocking, and it is full just now
                self._last = None
            except OSError:  # a closed pipe, a terminal that hung up, or a full disk
                self._is_lost = True
                _discard(self._descriptor)  # for native code and child processes
        text = content.decode(errors="replace")
        if "\r" in text:  # a progress bar is being redrawn after the last whole line
            text = text[: text.rfind("\n") + 1]
        try:
            with self.overflow.open("a", encoding="utf-8") as file:
                file.write(for_display(_STYLE.sub("", text)))
        except OSError:  # there is nowhere left to report this
            _GuardedOutput.overflow = Path(os.devnull)
        return len(content)


def _discard(descriptor: int) -> None:
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def guard_output() -> None:
    """For a process that must outlive its terminal. A stream that the caller has replaced is left alone."""
    logging.raiseExceptions = False  # on a full disk, each line of each library's log would print a traceback
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        is_forked = isinstance(
            getattr(getattr(stream, "buffer", None), "raw", None), _GuardedOutput
        )  # its thread is gone
        if is_forked or (stream is not None and stream is getattr(sys, f"__{name}__")):
            stream.flush()
            raw = io.BufferedWriter(_GuardedOutput(stream.fileno()))
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True))


def send_overflow_to(path: Path) -> None:
    _GuardedOutput.overflow = path
