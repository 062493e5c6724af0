"""Requests to a live run: an empty file in its `control/`, named after the action. The run deletes it as it acts."""

import shutil
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Self

ACTIONS = ("save", "stop", "evaluate", "trace")
_POLL_SECONDS = 0.25  # each look takes the GIL from the training thread


class RequestInbox:
    """For rank 0. A thread watches the folder, since one look can take milliseconds on shared storage."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_requests, self._stop = threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        self._folder.mkdir(exist_ok=True)
        self.remove(ACTIONS)  # those for an earlier launch, which was killed
        threading.Thread(target=self._watch, name="control", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop.set()
        shutil.rmtree(self._folder, ignore_errors=True)

    def pending(self) -> list[str]:
        if not self._has_requests.is_set():
            return []
        self._has_requests.clear()
        return self._list()

    def remove(self, actions: Iterable[str]) -> None:
        for action in actions:
            (self._folder / action).unlink(missing_ok=True)

    def _list(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("*") if path.name in ACTIONS)

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            if self._list():
                self._has_requests.set()
