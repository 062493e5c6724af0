"""How long torchrun lets the ranks save after a signal."""

import os
import re
import signal

import pytest
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import api
from torch.distributed.run import get_args_parser

from harness.cli.train import torchrun
from tests.support.launch import ROOT, environment, run


@pytest.mark.parametrize(("variable", "seconds"), [(None, 600), ("45", 45)])
def test_harness_train_gives_its_ranks_time_to_save_on_any_torch(monkeypatch, variable, seconds):
    """The real torchrun, with the signal arriving just when its ranks would start."""

    def invoke_run(agent, _role):
        agent._pcontext = object.__new__(api.SubprocessContext)
        vars(agent._pcontext).update(_tail_logs=[], filtered_stdout=None, filtered_stderr=None)
        raise api.SignalException("stop", signal.SIGUSR1)

    closed = []
    monkeypatch.setattr(
        os, "environ", {**os.environ, **({"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": variable} if variable else {})}
    )
    monkeypatch.setattr(LocalElasticAgent, "_invoke_run", invoke_run)
    monkeypatch.setattr(api.PContext, "close", api.PContext.close)  # so that it is restored
    monkeypatch.setattr(api.SubprocessContext, "_close", lambda _, death_sig, timeout: closed.append(timeout))
    assert (torchrun(1, []), closed) == (128 + signal.SIGUSR1, [seconds])


def test_the_slurm_example_asks_for_cpus_and_memory_and_suits_any_torchrun(tmp_path):
    example = ROOT / "examples" / "slurm.sbatch"
    for name, body in {"scontrol": "echo localhost", "srun": 'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "localhost", "SLURM_NNODES": "1", "SLURM_CPUS_PER_TASK": "64"}
    env = environment(PATH=f"{tmp_path}:{os.environ['PATH']}", **job)
    seconds, *words = run(["bash", example], cwd=tmp_path, env=env).stdout.split()
    directives = dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", example.read_text(), re.M))
    assert {"cpus-per-task", "mem"} <= directives.keys()
    assert 30 < int(seconds) < int(directives["signal"].partition("@")[2])
    assert words[:3] == ["--cpus-per-task", "64", ".venv/bin/torchrun"]
    assert "--shutdown-timeout" not in words
    assert get_args_parser().parse_args(words[3:]).training_script == "harness/train.py"
