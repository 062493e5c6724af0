"""Starts the ranks of a real run by forking, which spares each launch the seconds that its imports take."""

import os
import socket
import sys
import traceback
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "TOKENIZERS_PARALLELISM": "false"}

import torch.distributed.fsdp  # noqa: F401
import wandb  # noqa: F401
from transformers import LlamaForCausalLM, Qwen3ForCausalLM  # noqa: F401

import harness.engine.checkpoints.state
import harness.run.job  # noqa: F401
from harness.run import launch


def start(ranks: int, overrides: list[str], log: Path) -> list[int]:
    """The process ids, in rank order."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    sizes = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    sys.stdout.flush()
    pids = []
    for rank in range(ranks):
        if pid := os.fork():
            pids.append(pid)
            continue
        os.setsid()
        os.environ |= meeting | sizes | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        with log.open("ab") as output:
            for descriptor in (1, 2):
                os.dup2(output.fileno(), descriptor)
        os._exit(_train(overrides))
    return pids


def finish(pids: list[int], log: Path) -> list[int]:
    """Each rank's peak resident memory, in bytes."""
    ends = [os.wait4(pid, 0) for pid in pids]
    if any(status for _, status, _ in ends):
        sys.exit(f"A run failed:\n{log.read_text()[-3000:]}")
    return [usage.ru_maxrss * 1024 for _, _, usage in ends]


def _train(overrides: list[str]) -> int:
    sys.argv = ["harness/train.py", *overrides]
    try:
        launch.main()
    except SystemExit as ended:
        return int(ended.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
    return 1
