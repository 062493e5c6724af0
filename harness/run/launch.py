"""One rank's start-up: check every job's config, set the autoload variable, and only then import torch."""

import argparse
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from harness.diag import autoload
from harness.errors import UserError
from harness.run.compose import CONF, HYDRA_VERSION, Composer, check_output_folder, resolve
from harness.run.config import Config
from harness.run.order import Order
from harness.schema import parse

EXIT_BAD_INPUT = 2
_WAIT_FOR_MESSAGE_SECONDS = 30


@dataclass
class Launch:
    """What outlives a job of a sweep."""

    composer: Composer
    autoload: autoload.Request
    configs: list[Config]
    failed_jobs: list[int] = field(default_factory=list)

    @classmethod
    def check(cls, arguments: argparse.Namespace) -> "Launch":
        composer = Composer(arguments.config_name, arguments.config_path, arguments.config_dir)
        jobs = composer.jobs(arguments.overrides, sweep=arguments.multirun)
        check_output_folder(arguments.overrides, sweep=arguments.multirun)
        switch = jobs[0].get("autoload")
        if any(job.get("autoload") != switch for job in jobs):
            raise UserError("autoload cannot be swept, since a launch imports torch once. Launch once per value.")
        # Before the schema is checked, because a user's own `_target_` may import torch.
        asked = autoload.request(switch if isinstance(switch, bool) else None)
        configs = [parse(Config, job) for job in jobs]
        for config in configs:
            config.check_paths()
        return cls(composer, asked, configs)

    def run(self, composed: DictConfig) -> None:
        settings, state = resolve(composed), HydraConfig.get()
        config = parse(Config, settings)
        import_torch()
        autoload.keep_transformers_from_loading(self.autoload)
        from harness.run.job import run_job

        in_sweep = state.mode == RunMode.MULTIRUN
        order = Order(
            config=config,
            settings=settings,
            overrides=list(state.overrides.task),
            path=Path(state.runtime.output_dir),
            sweep_number=int(state.job.num) if in_sweep else None,
            composer=self.composer,
            autoload=self.autoload,
        )
        status = run_job(order)
        if status == "stopped":
            sys.exit(1)  # a signal ends the whole sweep
        if status == "failed":
            self.failed_jobs.append(order.sweep_number or 0)


def main() -> None:
    arguments = get_args_parser().parse_args()
    OmegaConf.register_new_resolver("launch", _launch_stamp, replace=True)
    as_hydra_app = hydra.main(config_path=str(CONF), config_name="config", version_base=HYDRA_VERSION)
    if only_informs(arguments):
        as_hydra_app(lambda _: None)()
        return
    try:
        launch = Launch.check(arguments)
    except UserError as error:
        refuse(error)

    def train(composed: DictConfig) -> None:
        try:
            launch.run(composed)
        except UserError as error:
            refuse(error)

    as_hydra_app(train)()
    if launch.failed_jobs:
        if arguments.multirun and os.environ.get("RANK", "0") == "0":
            print(f"Failed jobs: {', '.join(map(str, launch.failed_jobs))}.", file=sys.stderr)
        sys.exit(1)


def only_informs(arguments: argparse.Namespace) -> bool:
    return bool(arguments.help or arguments.hydra_help or arguments.cfg or arguments.info or arguments.shell_completion)


def refuse(error: UserError) -> NoReturn:
    """For a mistake that all ranks find alike. One per node prints it; torchrun then ends the others."""
    if os.environ.get("LOCAL_RANK", "0") != "0" and "TORCHELASTIC_RUN_ID" in os.environ:
        time.sleep(_WAIT_FOR_MESSAGE_SECONDS)
    print(f"Error: {error}", file=sys.stderr, flush=True)
    sys.exit(EXIT_BAD_INPUT)


def import_torch() -> None:
    try:
        import torch  # noqa: F401
    except RuntimeError as error:
        if "backend extension" not in str(error):
            raise
        refuse(
            UserError(f"A torch device plug-in failed to load: {error.__cause__!r}. Mend it, or set autoload=false.")
        )


def _launch_stamp(part: str) -> str:
    """`${launch:date}` and `${launch:name}`, which unlike `${now:...}` are the same on all ranks."""
    import_torch()
    from harness.run.rendezvous import launch_stamp

    return launch_stamp()[part]
