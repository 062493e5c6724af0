"""Fetches the states of announced micro-batches, one document a request, within a budget of host memory."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.data.batch import Span, TextBatch
from harness.distributed.tensors import pin

_LAST_REQUESTS_SECONDS = 10.0

_Key = tuple[tuple[Span, ...], bytes]


@dataclass(eq=False)
class _Fetch:
    ids: Tensor  # [rows x width]
    waiting: deque[Span]
    unfinished: int
    training: bool
    states: Tensor | None = None  # allocated with its first request
    error: Exception | None = None


class StatePrefetcher:
    """Training and evaluation each have the budget, since either may have filled it when the other begins."""

    def __init__(
        self, fetch: Callable[[list[int]], Tensor], row: Tensor, device: torch.device, concurrency: int, budget: float
    ) -> None:
        """`fetch` gives a document's states. `row` has the width and dtype of one token's."""
        self._fetch, self._row, self._device = fetch, row, device
        self._concurrency, self._budget = concurrency, budget
        self._announced: dict[_Key, _Fetch] = {}  # in order
        self._awaited: _Fetch | None = None
        self._changed, self._running, self._closed = threading.Condition(), 0, False

    def expect(self, batch: TextBatch, *, training: bool) -> None:
        with self._changed:
            self._announced.setdefault(_key(batch), _new_fetch(batch, training))
            self._start_requests()

    def forget(self, batch: TextBatch) -> None:
        with self._changed:
            self._announced.pop(_key(batch), None)
            self._start_requests()

    def take(self, batch: TextBatch) -> Tensor:
        """[rows x width, width of a row] on the host, with zeros for padding. The batch need not be announced."""
        with self._changed:
            self._awaited = fetch = self._announced.pop(_key(batch), None) or _new_fetch(batch, training=False)
            self._start_requests()
            self._changed.wait_for(lambda: fetch.error or not fetch.unfinished)
            self._awaited = None
        if fetch.error:
            raise fetch.error
        assert fetch.states is not None
        return fetch.states

    def close(self) -> None:
        """Waits a little for the requests under way, so that their files are deleted."""
        deadline = time.monotonic() + _LAST_REQUESTS_SECONDS
        with self._changed:
            self._closed = True
            self._announced.clear()
            self._changed.wait_for(lambda: not self._running, deadline - time.monotonic())

    def _start_requests(self) -> None:
        while not self._closed and self._running < self._concurrency and (fetch := self._next()):
            if fetch.states is None:
                fetch.states = pin(self._row.new_zeros(len(fetch.ids), len(self._row)), self._device)
            self._running += 1
            # A daemon, so that a stuck server cannot keep the process from ending.
            threading.Thread(target=self._request, args=(fetch, fetch.waiting.popleft()), daemon=True).start()

    def _next(self) -> _Fetch | None:
        if self._awaited and self._awaited.waiting:
            return self._awaited
        for training in (False, True):  # the loop is waiting for any evaluation that has been announced
            size = 0
            for place, fetch in enumerate(each for each in self._announced.values() if each.training == training):
                size += len(fetch.ids) * self._row.nbytes
                if place and size > self._budget:
                    break
                if fetch.waiting:
                    return fetch
        return None

    def _request(self, fetch: _Fetch, span: Span) -> None:
        assert fetch.states is not None
        try:
            fetch.states[span.where] = self._fetch(fetch.ids[span.where].tolist())
        except Exception as error:  # raised again by `take`
            fetch.error = error
        with self._changed:
            self._running -= 1
            fetch.unfinished -= 1
            if fetch.error:
                fetch.waiting.clear()
            self._changed.notify_all()
            self._start_requests()


def _key(batch: TextBatch) -> _Key:
    """By the tokens, since a collator may give an example other ones in each epoch."""
    return batch.spans, batch.input_ids.cpu().numpy().tobytes()


def _new_fetch(batch: TextBatch, training: bool) -> _Fetch:
    return _Fetch(batch.input_ids.cpu().flatten(), deque(batch.spans), len(batch.spans), training)
