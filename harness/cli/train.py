"""`harness train`: torchrun with the right number of ranks, after a config check that takes under a second."""

import logging
import os
import sys

from hydra._internal.utils import get_args_parser

from harness.run import launch
from harness.run.config import Config

_CPU_RANKS = 2
_FORWARDED_SIGNALS = "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"


def train(arguments: list[str]) -> None:
    parsed = get_args_parser().parse_args(arguments)
    # The check also sets the autoload variable, here early enough to cover torchrun's own import of torch.
    checked = None if launch.only_informs(parsed) else launch.Launch.check(parsed)
    if checked is None or (checked.sweep and checked.sweep.starts_its_own_ranks):
        sys.argv = ["harness train", *arguments]
        launch.main()
        return
    recorded = checked.recorded.record.facts["world_size"] if checked.recorded else None
    sys.exit(torchrun(ranks_here(checked.first_config, wanted=recorded), arguments))


def ranks_here(config: Config, wanted: int | None) -> int:
    """As many as an earlier run had, if they fit; else one per accelerator, or two on a CPU."""
    launch.import_torch()
    import torch

    from harness.run.rendezvous import device_type

    on_cpu = device_type(config.train.device) == "cpu"
    usual = _CPU_RANKS if on_cpu else torch.accelerator.device_count()
    return wanted if wanted and wanted <= (2 * (os.cpu_count() or 1) if on_cpu else usual) else usual


def torchrun(ranks: int, arguments: list[str]) -> int:
    """Returns the exit code."""
    import torch
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the ranks report for themselves
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", _FORWARDED_SIGNALS]
    try:
        main([*options, "-m", "harness.train", "--", *arguments])
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failed:
        rank, first = failed.get_first_failure()
        if first.exitcode < 0:
            words = f"Error: rank {rank} was killed by {first.signal_name()}. SIGKILL often means out of memory."
            print(words, file=sys.stderr)
        return max(first.exitcode, 1)
    return 0
