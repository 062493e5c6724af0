"""`harness train`: torchrun with the right number of ranks, after a config check that takes under a second."""

import logging
import os
import sys

from hydra._internal.utils import get_args_parser

from harness.run import launch

_CPU_RANKS = 2


def train(arguments: list[str]) -> None:
    parsed = get_args_parser().parse_args(arguments)
    if launch.only_informs(parsed):
        sys.argv = ["harness train", *arguments]
        launch.main()
        return
    # The check also sets the autoload variable, here early enough to cover torchrun's own import of torch.
    config = launch.Launch.check(parsed).configs[0]
    launch.import_torch()
    import torch
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    from harness.run.rendezvous import device_type

    ranks = _CPU_RANKS if device_type(config.train.device) == "cpu" else torch.accelerator.device_count()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the ranks report for themselves
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    try:
        torchrun([*options, "-m", "harness.train", "--", *arguments])
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as failed:
        rank, first = failed.get_first_failure()
        if first.exitcode < 0:
            sys.exit(f"Error: rank {rank} was killed by {first.signal_name()}. SIGKILL often means out of memory.")
        sys.exit(first.exitcode)
