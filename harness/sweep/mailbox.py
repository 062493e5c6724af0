"""Messages between the ranks of a sweep, which share no process group. They travel through the launcher's store."""

import itertools
import json
import os
import queue
import threading
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, Store

from harness.distributed.launcher import LAUNCHER
from harness.distributed.rendezvous import fresh_store

Message = dict[str, Any]
END = "end"  # the kind of a rank's last message
_NO_TIMEOUT = timedelta(days=365)


class Mailbox:
    def __init__(self, timeout: float) -> None:
        self.rank, self.size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self._received = queue.SimpleQueue[Message]()
        if self.size > 1:
            limit = timedelta(seconds=timeout)
            self._store = LAUNCHER.wait_for(lambda: fresh_store("sweep", self.rank, self.size, limit))
            own = LAUNCHER.wait_for(self._store.clone)  # type: ignore[attr-defined]
            self._reader = threading.Thread(target=self._read, args=(own,), name="mailbox", daemon=True)
            self._reader.start()

    def send(self, rank: int, kind: str, **content: Any) -> None:
        text = json.dumps({"kind": kind, "from": self.rank, **content})

        def post() -> None:
            self._store.set(key := f"{rank}/{self._store.add(f'{rank}/count', 1)}", text)
            self._store.check([key])  # `set` waits for no answer

        if rank == self.rank and (kind != END or self.size == 1):
            self._received.put(json.loads(text))
        else:
            LAUNCHER.wait_for(post)

    def end(self, results: list[Any]) -> None:
        """Rank 0 gets its own message last, since it may host the store."""
        for rank in reversed(range(self.size)):
            self.send(rank, END, results=results)

    def receive(self, seconds: float) -> Message | None:
        try:
            return self._received.get(timeout=seconds)
        except queue.Empty:
            return None

    def _read(self, store: Store) -> None:
        """It ends with the last message, since a call that returns during Python's shutdown aborts the process."""
        for number in itertools.count(1):
            try:
                store.wait([key := f"{self.rank}/{number}"], _NO_TIMEOUT)
                message = json.loads(store.get(key))
            except DistError as error:
                message = {"kind": "lost", "error": str(error).partition("\n")[0]}
            self._received.put(message)
            if message["kind"] in (END, "lost"):
                return
