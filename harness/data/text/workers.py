"""Encodes batches in order, on several processes if asked.

Chat templates run in Python, so threads would not help. The processes are spawned, because a fork of a
process with gloo's or the tokeniser's threads can deadlock.
"""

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

_BYTES_PER_WORKER = 8_000_000  # with less to do, a worker does not earn back the seconds that it takes to start

_encoder: Encoder  # in a worker


def worker_count(source_bytes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, source_bytes // _BYTES_PER_WORKER))


def encode_all(
    encoder: Encoder, batches: Iterable[RecordChunk], workers: int
) -> Generator[tuple[Shard, int], None, None]:
    """Each batch's shard, with the bytes that had been read by the batch's end."""
    if workers == 1:
        yield from ((encoder(batch), batch.bytes_read) for batch in batches)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (encoder,))
    pending: deque[Future[tuple[Shard, int]]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_encode, batch))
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
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's workers would otherwise wait for ever once the builder is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(batch: RecordChunk) -> tuple[Shard, int]:
    return _encoder(batch), batch.bytes_read
