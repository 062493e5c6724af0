"""Messages between ranks that use no collective, since those may be hanging."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch.distributed import Store

from harness.distributed.launcher import LimitedStore, StoreUnavailableError
from harness.io.files import write_atomic
from harness.redaction import redact

T = TypeVar("T")
log = logging.getLogger(__name__)


class Channel:
    """Keys and JSON values in the launcher's store, or in files while it does not answer. Any thread may use it."""

    def __init__(self, store: Store) -> None:
        self._store = LimitedStore(store.clone)  # type: ignore[attr-defined]
        self.fallback: Path | None = None  # a folder that all ranks see, new for each attempt

    def heartbeat(self, *, alive: bool) -> int:
        """Returns a number that changes whenever any rank calls this with `alive=True`."""

        def by_file(path: Path) -> int:
            if alive:
                path.touch()
            return path.stat().st_mtime_ns if path.exists() else 0

        return self._use("heartbeat", lambda store: store.add("heartbeat", int(alive)), by_file) or 0

    def post(self, key: str, value: Any) -> None:
        text = json.dumps(value)

        def by_store(store: Store) -> None:
            store.set(key, text)
            store.check([key])  # `set` waits for no answer

        self._use(key, by_store, lambda path: write_atomic(path, json.dumps(redact(value))))

    def post_first(self, key: str, value: Any) -> bool:
        """False if another rank has posted another value under `key`, which then stays."""
        text = json.dumps(value)

        def by_file(path: Path) -> bool:
            try:
                path.with_suffix(".taken").touch(exist_ok=False)
            except FileExistsError:
                return False
            write_atomic(path, json.dumps(redact(value)))
            return True

        return self._use(key, lambda store: store.compare_set(key, "", text).decode() == text, by_file) is not False

    def read(self, key: str) -> Any:
        """None if nothing has been posted."""
        text = self._use(
            key,
            lambda store: store.get(key) if store.check([key]) else None,
            lambda path: path.read_bytes() if path.exists() else None,
        )
        return json.loads(text) if text else None

    def _use(self, key: str, by_store: Callable[[Store], T], by_file: Callable[[Path], T]) -> T | None:
        try:
            return self._store.call(by_store)
        except StoreUnavailableError:
            if self.fallback is None:
                return None
        try:
            self.fallback.mkdir(parents=True, exist_ok=True)
            return by_file(self.fallback / key)
        except OSError as error:
            log.info("With neither the store nor %s, the ranks cannot reach each other: %s", self.fallback, error)
            self.fallback = None
            return None
