"""Real processes: under torchrun, or forked where the launcher is not what is tested."""

import atexit
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.verify.local_ranks import LocalRanks

ROOT = Path(__file__).parents[2]
TRAIN = str(ROOT / "harness" / "train.py")
TIMEOUT = 600


def torchrun_command(ranks, *arguments):
    """Arguments before the script are torchrun's own."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]


def environment(*paths, **variables):
    return {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, [*paths, ROOT])), **variables}


def run(command, *, cwd=None, env=None, check=True):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=env or environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def run_ranks(ranks, *arguments, cwd=None, check=True):
    """Like `run(torchrun_command(ranks, ...))` without torchrun's options, but it starts in a moment."""
    with tempfile.TemporaryDirectory() as folder:
        output, deadline = (Path(folder, "out"), Path(folder, "err")), time.monotonic() + TIMEOUT
        arguments = list(map(str, arguments))
        with LocalRanks(ranks, _as_main, arguments, cwd or Path.cwd(), output=output, variables=environment()) as local:
            while not local.wait(seconds=1):
                assert time.monotonic() < deadline, output[1].read_text()
        code = max(abs(process.exitcode) for process in local.processes)
        done = subprocess.CompletedProcess(arguments, code, *(path.read_text() for path in output))
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def _as_main(arguments, cwd):
    os.chdir(cwd)
    sys.argv = arguments[arguments[0] == "-m" :]
    try:
        (runpy.run_module if arguments[0] == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # which multiprocessing skips; W&B's service ends there


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"data.path='{path}'"


def stand_in_torch_npu(folder, body=""):
    """A package that torch autoloads as it would the real one, once `folder` is on PYTHONPATH."""
    (folder / "torch_npu").mkdir(parents=True)
    (folder / "torch_npu" / "__init__.py").write_text(f"def _autoload():\n    {body or 'pass'}\n")
    (info := folder / "torch_npu-0.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch_npu\nVersion: 0.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    return folder


def run_json(folder):
    return json.loads((folder / "run.json").read_text())


def wandb_records(folder):
    """What the W&B client wrote for an offline run, over all its attempts; and the folder of the last."""
    records = []
    for files in sorted((folder / "wandb").glob("offline-run-*")):
        output = run([sys.executable, "-m", "wandb", "leet", "inspect", "--json", files], check=False).stdout
        records += map(json.loads, output.splitlines())
    return files, records


OWN_CONF = str(ROOT / "tests" / "support" / "own" / "conf")
OWN = ["--config-dir", OWN_CONF, "loss=bigram", "data=sums", "model=tiny"]  # starts in seconds: it loads no model
