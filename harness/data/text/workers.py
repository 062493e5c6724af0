"""Encodes chunks of records in order, optionally in several processes.

Chat templates run in Python, so threads would not help. The processes are spawned, because a fork of a
process with gloo's or the tokeniser's threads can deadlock.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from harness.data.text.encode import Encoder, RecordChunk
from harness.data.text.store import Shard
from harness.errors import UserError

_BYTES_PER_WORKER = 8_000_000  # below this, a worker's start-up time exceeds what it saves

_encoder: Encoder  # in a worker


def worker_count(source_bytes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, source_bytes // _BYTES_PER_WORKER))


def encode_all(
    encoder: Encoder, chunks: Iterable[RecordChunk], workers: int
) -> Generator[tuple[Shard, int], None, None]:
    """Each chunk's shard, with the number of source bytes read by the end of that chunk."""
    if workers == 1:
        yield from (_encode(chunk, encoder) for chunk in chunks)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (encoder,))
    pending: deque[Future[tuple[Shard, int]]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(_encode_in_worker, chunk))
            if len(pending) > 2 * workers:  # Executor.map would read the whole file ahead
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise UserError(
            "A tokenising process died: memory ran out, or the main script lacks "
            "`if __name__ == '__main__':`. Run again with data.workers=1; finished shards are kept."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(encoder: Encoder) -> None:
    global _encoder  # noqa: PLW0603
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the other cores have workers of their own
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Otherwise the pool's workers would hang after the parent is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode_in_worker(chunk: RecordChunk) -> tuple[Shard, int]:
    return _encode(chunk, _encoder)


def _encode(chunk: RecordChunk, encoder: Encoder) -> tuple[Shard, int]:
    # A chunk's objects all die at its end. Collecting earlier would promote them, and so cause full collections.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return encoder(chunk), chunk.bytes_read
    finally:
        if was_enabled:
            gc.enable()
