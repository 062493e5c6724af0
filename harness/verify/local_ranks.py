"""Ranks on this machine, forked from a server that has done the slow imports once. For checks, not for training."""

import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

_GRACE_SECONDS = 10.0  # after a rank fails, how long its peers get to exit before they are killed


def warm_up() -> None:
    """Start the server now, so that its imports overlap other work."""
    multiprocessing.set_forkserver_preload(["harness.verify.preload"])
    multiprocessing.forkserver.ensure_running()


class LocalRanks:
    """Each rank runs `function(*arguments)` with torchrun's environment, appending stdout and stderr to `output`."""

    def __init__(
        self,
        count: int,
        function: Callable[..., object],
        *arguments: Any,
        output: tuple[Path, Path],
        variables: Mapping[str, str] | None = None,
    ) -> None:
        from torch.distributed import TCPStore

        warm_up()
        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = {
            **(os.environ if variables is None else variables),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        start = multiprocessing.get_context("forkserver").Process
        per_rank = (shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(count))
        self.processes = [start(target=_rank_main, args=(each, output, function, arguments)) for each in per_rank]

    def __enter__(self) -> Self:
        for process in self.processes:
            process.start()
        return self

    def wait(self, seconds: float) -> bool:
        """Whether they are done: all have ended, or one has failed."""
        if running := [process.sentinel for process in self.processes if process.is_alive()]:
            multiprocessing.connection.wait(running, seconds)
        codes = [process.exitcode for process in self.processes]
        return any(codes) or None not in codes

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for process in self.processes:
            process.join(0 if error else _GRACE_SECONDS)
            process.kill()
            process.join()


def _rank_main(
    variables: Mapping[str, str], output: tuple[Path, Path], function: Callable[..., object], arguments: tuple[Any, ...]
) -> None:
    import torch

    gc.freeze()  # or the first collection would trigger copy-on-write of every page inherited from the server
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(int(variables.get("OMP_NUM_THREADS", "1")))
    for stream, path in zip((sys.stdout, sys.stderr), output, strict=True):
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream.fileno())
    function(*arguments)
