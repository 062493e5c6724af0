"""Loads the next items in a thread while the current one is used."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def prefetched(load: Callable[[Item], Loaded], items: Iterable[Item], ahead: int) -> Generator[Loaded, None, None]:
    """As `map`. With `ahead` of 0 there is no thread."""
    if ahead == 0:
        yield from map(load, items)
        return
    pending: deque[Future[Loaded]] = deque()
    worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="loader")
    try:
        for item in items:
            pending.append(worker.submit(load, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        worker.shutdown(wait=False, cancel_futures=True)
