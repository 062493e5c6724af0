"""Starts training: `main` in each rank, and `harness train`, which checks the config and then runs torchrun."""

import argparse
import logging
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.utils import get_args_parser

from harness.config.compose import interpolating, print_with_hydra, redact_hydras_files
from harness.config.launch_time import Stamp, stamped_by
from harness.diag import autoload
from harness.diag.config import A_STRAGGLER, EXIT_STRAGGLER
from harness.distributed import launcher
from harness.distributed.launcher import LAUNCHER, LauncherLostError
from harness.errors import EXIT_BAD_INPUT, UserError, exit_with_error
from harness.report.wandb_agent import Agent
from harness.run.config import Config
from harness.run.hydra_job import HydraRuntime, train_job
from harness.run.launch import Launch, load_launch
from harness.run.signals import stop_signals
from harness.run.spec import JobResult
from harness.sweep.multirun import check_sweep, run_sweep
from harness.sweep.plugins import uses_plugins
from harness.terminal import guard_output, say, show_warnings

_CPU_RANKS = 2
_SHUTDOWN_SECONDS = 600  # from a stop signal until torchrun kills its ranks; its own 30 are too few for a large save


def _agreed_stamp() -> Stamp:
    autoload.import_torch()
    from harness.distributed.rendezvous import launch_stamp

    try:
        return launch_stamp()
    except LauncherLostError as error:  # OmegaConf would wrap it in a traceback
        if launcher.prints_for_its_node():
            say(f"Error: {error}")
        sys.exit(1)


@stamped_by(_agreed_stamp)
def main() -> None:
    """One rank: check every job's config, set the autoload variable, and only then import torch."""
    # At its warning level, torch prints a C++ stack for each call to a store that is gone. We report that in a line.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        arguments, agent = _parse(sys.argv[1:])
        if _only_prints(arguments):
            print_with_hydra()
            return
        guard_output()
        show_warnings()
        redact_hydras_files()
        with autoload.reporting_load_failure():  # a user's `_target_` may import torch
            launch = load_launch(arguments)
        LAUNCHER.timeout = launch.jobs[0].config.diag.watchdog.timeout
        results = run_sweep(launch, agent) if launch.command.is_sweep else [_run_single(launch, agent)]
    except UserError as error:
        exit_with_error(error)
    sys.exit(_exit_code(results, is_sweep=launch.command.is_sweep))


def _parse(words: list[str]) -> tuple[argparse.Namespace, Agent | None]:
    parser, agent = get_args_parser(), Agent.from_environment()
    # torch.distributed.launch passes it, and sets LOCAL_RANK too.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args(agent.without_its_arguments(words) if agent else words)
    arguments.overrides += agent.overrides(words) if agent else []
    return arguments, agent


def _run_single(launch: Launch, agent: Agent | None) -> JobResult:
    job = replace(launch.jobs[0], agent=agent)
    if launch.record and job.config.repeat is None:
        folder = launch.record.path
    else:
        with interpolating(launch.command.root):
            folder = Path(launch.hydra.runtime.output_dir)
    return HydraRuntime(launch.command).run(launch.command.config({}, folder=folder), lambda: train_job(job, folder))


def _exit_code(results: list[JobResult], *, is_sweep: bool) -> int:
    if any(result.status == "refused" for result in results):
        return EXIT_BAD_INPUT
    if any(result.status == "failed" for result in results):
        return 1
    signals = [result.signal for result in results if result.signal and (is_sweep or result.status == "stopped")]
    if A_STRAGGLER in signals:
        return EXIT_STRAGGLER
    # torchrun restarts a rank that exits with anything but 0. It exits non-zero itself when it gets the signal.
    if not signals or "TORCHELASTIC_RUN_ID" in os.environ:
        return 0
    return 128 + signal.Signals[signals[0]] if signals[0] in signal.Signals.__members__ else 1


def _only_prints(arguments: argparse.Namespace) -> bool:
    return bool(arguments.help or arguments.hydra_help or arguments.cfg or arguments.info or arguments.shell_completion)


def train(arguments: list[str]) -> None:
    """`harness train`"""
    parsed, _ = _parse(arguments)
    # Loading also sets the autoload variable, early enough to cover torchrun's own import of torch.
    launch = None if _only_prints(parsed) else load_launch(parsed)
    if launch and launch.command.is_sweep:
        check_sweep(launch)
    if launch is None or (launch.command.is_sweep and uses_plugins(launch)):  # which start their own processes
        sys.argv = ["harness train", *arguments]
        main()
        return
    recorded = launch.record.metadata["world_size"] if launch.record else None
    sys.exit(torchrun(ranks_here(launch.jobs[0].config, wanted=recorded), arguments))


def ranks_here(config: Config, wanted: int | None) -> int:
    """As many as an earlier run had, if they fit; else one per accelerator, or two on a CPU."""
    autoload.import_torch()
    import torch

    from harness.distributed.rendezvous import device_type

    on_cpu = device_type(config.train.device, warns=False) == "cpu"  # the ranks will
    usual = _CPU_RANKS if on_cpu else torch.accelerator.device_count()
    return wanted if wanted and wanted <= (2 * (os.cpu_count() or 1) if on_cpu else usual) else usual


def torchrun(ranks: int, arguments: list[str], module: str = "harness.train") -> int:
    """Returns the exit code."""
    import torch
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as run_torchrun

    guard_output()
    _extend_shutdown_timeout()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the ranks report for themselves
    forwarded = ",".join(each.name for each in [*stop_signals(), signal.SIGQUIT])
    options = [
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        f"--signals-to-handle={forwarded}",
    ]
    try:
        run_torchrun([*options, "-m", module, "--", *arguments])
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failed:
        rank, first = failed.get_first_failure()
        if first.exitcode < 0:
            say(f"Error: rank {rank} was killed by {first.signal_name()}. SIGKILL often means out of memory.")
        return max(first.exitcode, 1)
    return 0


def _extend_shutdown_timeout() -> None:
    from torch.distributed.elastic.multiprocessing.api import PContext
    from torch.distributed.launcher.api import LaunchConfig

    seconds = os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SHUTDOWN_SECONDS))
    if not seconds.isdecimal():
        raise UserError(f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT={seconds} is not a whole number of seconds.")
    if hasattr(LaunchConfig, "shutdown_timeout"):
        return
    close = PContext.close  # torch 2.11 does not read the variable

    def close_later(self: PContext, death_sig: signal.Signals | None = None, **options: Any) -> None:
        """After a rank has failed there is no `death_sig`, and its peers get the usual time."""
        close(self, death_sig, **({"timeout": int(seconds)} if death_sig else {}) | options)

    PContext.close = close_later  # type: ignore[method-assign, assignment]
