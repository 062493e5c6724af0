"""The output file. Each line records its prompt and settings, so resuming needs no other state."""

import fcntl
import json
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.generation.prompts import Conversation

FORMAT_VERSION = 1
_LINE_START = b'{"messages": '
_HINT = "Choose another --output."


class AnswerFile:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self._path, self._settings = path, {"version": FORMAT_VERSION, **settings}
        self.digests: dict[int, str] = {}  # by prompt index, for the records already in the file
        self.replies = self.cut_off = 0
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        except OSError as error:
            raise UserError(f"--output {path} cannot be written: {error.strerror}. {_HINT}") from error
        try:
            self._resume()
        except BaseException:
            self._file.close()
            raise

    def append(self, conversation: Conversation) -> None:
        origin = {"index": conversation.prompt.index, "digest": conversation.prompt.digest, "settings": self._settings}
        record = {**conversation.record(), "regenerated": origin}
        self._file.write(json.dumps(record, default=str).encode() + b"\n")
        self._file.flush()
        self._count(record)

    def close(self) -> None:
        self._file.close()

    def _resume(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another job is writing {self._path}. Wait for it, or choose another --output.") from None
        self._file.seek(0)
        valid_bytes = 0
        for number, line in enumerate(self._file, start=1):
            if (
                not line.endswith(b"\n")
                and _LINE_START.startswith(line[: len(_LINE_START)])
                and self._is_truncated(line)
            ):
                self._file.truncate(valid_bytes)
                return
            self._read(line, number)
            valid_bytes += len(line)

    def _is_truncated(self, last_line: bytes) -> bool:
        """Whether this is our own interrupted write, rather than a user's record with no trailing newline."""
        try:
            return "regenerated" in json.loads(last_line)
        except ValueError:
            return True

    def _read(self, line: bytes, number: int) -> None:
        try:
            record = json.loads(line)
            origin = record["regenerated"]
            self.digests[origin["index"]], settings = origin["digest"], dict(origin["settings"])
            self._count(record)
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{self._path}, line {number} was not written by this command. {_HINT}") from None
        for name, value in self._settings.items():
            if settings.get(name) != value:
                raise UserError(
                    f"{self._path} was made with {name} {json.dumps(settings.get(name))}, not {json.dumps(value)}. "
                    "Use the same settings to continue it, or choose another --output."
                )

    def _count(self, record: dict[str, Any]) -> None:
        for message in record["messages"]:
            self.cut_off += "cut_off" in message
            self.replies += message["role"] == "assistant" and message.get("weight") != 0
