"""Refreshes `report.html` while a run goes on, in a process of its own, since a thread would hold the GIL."""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PAUSE_SECONDS = 5.0  # at least
_PAUSE_PER_BUSY_SECOND = 200  # so that it takes half a percent of one core


@contextmanager
def refreshing_page(run: Path, log: Path) -> Iterator[None]:
    """The process ends with this one, however that ends, since its standard input then closes. Errors go to `log`."""
    command, root = [sys.executable, "-m", __name__, str(run.absolute())], Path(__file__).parents[2]
    with (
        log.open("a") as output,
        subprocess.Popen(
            command, cwd=root, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        ) as process,
    ):
        try:
            yield
        finally:
            process.terminate()  # and it is waited for, so that it cannot overwrite the final page


def _refresh(run: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that a half-written file is removed
    pause = _PAUSE_SECONDS
    while not select.select([sys.stdin], [], [], pause)[0]:
        from harness.io.run_folder import RunFolder  # only now, so that a short run pays nothing
        from harness.report.page.run import write_run_report

        os.nice(19)
        began = time.process_time()
        write_run_report(RunFolder(run))
        pause = max(_PAUSE_SECONDS, _PAUSE_PER_BUSY_SECOND * (time.process_time() - began))


if __name__ == "__main__":
    _refresh(Path(sys.argv[1]))
