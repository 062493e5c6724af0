"""Real processes under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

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
