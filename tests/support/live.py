"""Training commands that a test disturbs while they run."""

import ast
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.launch import OWN, TIMEOUT, environment, run

HARNESS = [sys.executable, "-c", "from harness.cli.main import main; main()"]
SMALL = [*OWN, "train.steps=12", "optim.lr=0.05", "hydra.run.dir=run"]


def gate(step):
    return ["+observers.gate._target_=parts.Gate", f"+observers.gate.step={step}"]


def wait_until(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def processes_in(folder):
    """The names of the live processes whose working directory is `folder`, by id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink() == folder and int(process.name) != os.getpid():
                found[int(process.name)] = (process / "comm").read_text().strip()
    return found


@contextmanager
def at_gate(command, cwd, env=None, **streams):
    """Yields the process once its run has reached the gate. Its output goes to `output`, unless streams are given."""
    with (cwd / "output").open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | streams
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=env or environment(), **streams)
    try:
        wait_until(lambda: (cwd / "reached").exists() or process.poll() is not None)
        assert process.poll() is None, (cwd / "output").read_text()
        yield process
    finally:
        for pid in processes_in(cwd):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


def paste(command, cwd, **variables):
    """Runs a printed command in bash, with this environment's programs on the path."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run(["bash", "-c", command], cwd=cwd, env=environment(PATH=path, **variables))


def as_pasted(command):
    """The words that bash makes of it."""
    script = f"{shlex.quote(sys.executable)} -c 'import sys; print(ascii(sys.argv[1:]))' {command}"
    return ast.literal_eval(run(["bash", "-c", script]).stdout)
