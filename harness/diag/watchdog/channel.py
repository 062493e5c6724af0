"""A key-value channel between the ranks' watchdogs. It uses no collective, since those may be hanging."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from torch.distributed import DistError, PrefixStore, Store

from harness.distributed.world import World
from harness.io.files import write_atomic

T = TypeVar("T")
log = logging.getLogger(__name__)
_STORE_TIMEOUT = timedelta(seconds=5)


class StatusChannel:
    """Uses its own connection to the launcher's store, and files in the run folder if the store is unreachable."""

    def __init__(self, store: Store, fallback: Path) -> None:
        self._job = World(store=store.clone())  # type: ignore[attr-defined]
        self._store: Store | None = PrefixStore("watchdog", self._job.store)
        self._store.set_timeout(_STORE_TIMEOUT)
        self._fallback = fallback

    def heartbeat(self, *, alive: bool) -> int:
        """Returns a number that changes whenever any rank calls this with `alive=True`."""

        def by_file() -> int:
            if alive:
                self._file("pulse").touch()
            return self._file("pulse").stat().st_mtime_ns if self._file("pulse").exists() else 0

        return self._store_or_file(lambda store: store.add("pulse", int(alive)), by_file)

    def post(self, key: str, value: Any) -> None:
        text = json.dumps(value)
        self._store_or_file(lambda store: store.set(key, text), lambda: write_atomic(self._file(key), text))

    def read(self, key: str) -> Any:
        def by_file() -> Any:
            with suppress(FileNotFoundError):
                return json.loads(self._file(key).read_text(encoding="utf-8"))

        return self._store_or_file(lambda store: json.loads(store.get(key)) if store.check([key]) else None, by_file)

    def failure(self) -> str | None:
        return self._store_or_file(lambda _: self._job.first_failure(), lambda: None)

    def _store_or_file(self, by_store: Callable[[Store], T], by_file: Callable[[], T]) -> T:
        if self._store is not None:
            try:
                return by_store(self._store)
            except DistError as error:
                log.info("The launcher's store is gone (%s). The watchdog now uses files in %s.", error, self._fallback)
                self._store = None
        return by_file()

    def _file(self, key: str) -> Path:
        self._fallback.mkdir(parents=True, exist_ok=True)
        return self._fallback / key
