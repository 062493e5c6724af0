"""One rank's start-up: check every job's config, set the autoload variable, and only then import torch."""

import argparse
import math
import os
import signal
import sys
import time
from contextlib import suppress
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
from harness.run.compose import CONF, HYDRA_VERSION, Composer, resolve
from harness.run.config import Config
from harness.run.order import Order, Outcome, SweepJob
from harness.run.overrides import as_override, check_output_folder
from harness.run.recorded import Recorded
from harness.run.resume import check_settings
from harness.run.settings import Plain
from harness.run.sweep import Sweep
from harness.schema import parse

EXIT_BAD_INPUT = 2
_WAIT_FOR_MESSAGE_SECONDS = 30


@dataclass
class Launch:
    """What outlives a job of a sweep. submitit pickles it, so it holds no `Config`, which may name a user's class."""

    composer: Composer
    autoload: autoload.Request
    jobs: list[Plain]
    recorded: Recorded | None
    sweep: Sweep | None
    outcomes: list[Outcome] = field(default_factory=list)

    @classmethod
    def check(cls, arguments: argparse.Namespace) -> "Launch":
        composer = Composer(arguments.config_name, arguments.config_path, arguments.config_dir)
        overrides, is_sweep = arguments.overrides, arguments.multirun
        if recorded := Recorded.named_in(overrides, composer):
            if is_sweep:
                raise UserError("To continue a sweep, run its command again with its hydra.sweep.dir, and no resume.")
            composer, jobs = recorded.composer, [recorded.settings]
        else:
            jobs = composer.jobs(overrides, sweep=is_sweep)
            declared = composer.hydra_settings(overrides)
            is_sweep |= declared.mode == RunMode.MULTIRUN
            if is_sweep and (params := declared.sweeper.get("params")):
                typed = {override.partition("=")[0] for override in overrides}
                overrides = [*(f"{key}={values}" for key, values in params.items() if key not in typed), *overrides]
                jobs = composer.jobs(overrides, sweep=True)
        if recorded and recorded.in_place:
            check_settings(recorded.record, recorded.settings, strict=False)
        else:
            check_output_folder(overrides, sweep=is_sweep)
        switch = jobs[0].get("autoload")
        if any(job.get("autoload") != switch for job in jobs):
            raise UserError("autoload cannot be swept, since a launch imports torch once. Launch once per value.")
        # Before the schema is checked, because a user's own `_target_` may import torch.
        asked = autoload.request(switch if isinstance(switch, bool) else None)
        for job in jobs:
            parse(Config, job).check_paths()
        return cls(composer, asked, jobs, recorded, Sweep.check(composer, overrides, jobs) if is_sweep else None)

    @property
    def first_config(self) -> Config:
        return parse(Config, self.jobs[0])

    def run_composed(self, composed: DictConfig) -> float:
        """Hydra's task. It returns the loss's quality metric, for adaptive sweepers."""
        state = HydraConfig.get()
        job = self.sweep.enter_job(state) if self.sweep else None
        return self._run(resolve(composed), list(state.overrides.task), Path(state.runtime.output_dir), job)

    def run_recorded(self, recorded: Recorded) -> None:
        path = recorded.record.path if recorded.in_place else self.composer.hydra_settings(recorded.overrides).run.dir
        self._run(recorded.settings, recorded.overrides, Path(path).absolute(), None)

    def import_libraries(self) -> None:
        import_torch()
        autoload.keep_transformers_from_loading(self.autoload)

    def exit_code(self) -> int:
        if any(outcome.status == "failed" for outcome in self.outcomes):
            return 1
        signals = [each.signal for each in self.outcomes if each.signal and (self.sweep or each.status == "stopped")]
        # torchrun would answer anything but 0 with a restart. It exits non-zero itself when it gets the signal.
        return 128 + signal.Signals[signals[0]] if signals and "TORCHELASTIC_RUN_ID" not in os.environ else 0

    def _run(self, settings: Plain, overrides: list[str], path: Path, job: SweepJob | None) -> float:
        self.composer.let_targets_import()
        try:
            order = Order(parse(Config, settings), settings, overrides, path, job, self.composer, self.autoload)
            self.import_libraries()
            from harness.run.job import run_job

            self.outcomes.append(outcome := run_job(order))
        except UserError as error:
            refuse(error)
        if outcome.signal and self.sweep:
            raise _SweepStopped
        return math.nan if outcome.quality is None else outcome.quality


class _SweepStopped(BaseException):
    """Hydra would catch an `Exception` and start the next job."""


def main() -> None:
    arguments = get_args_parser().parse_args()
    OmegaConf.register_new_resolver("launch", _launch_stamp, replace=True, use_cache=True)
    as_hydra_app = hydra.main(config_path=str(CONF), config_name="config", version_base=HYDRA_VERSION)
    if only_informs(arguments):
        as_hydra_app(lambda _: None)()
        return
    try:
        launch = Launch.check(arguments)
        if launch.sweep:
            launch.import_libraries()
            launch.sweep.announce()
            # Hydra would resolve a ${now:...} in the folder's name again, seconds later.
            place = max(map(sys.argv.index, arguments.overrides), default=len(sys.argv) - 1) + 1
            sys.argv.insert(place, as_override("hydra.sweep.dir", str(launch.sweep.folder)))
    except UserError as error:
        refuse(error)

    def train(composed: DictConfig) -> float:
        return launch.run_composed(composed)

    if launch.recorded:
        launch.run_recorded(launch.recorded)
    else:
        with suppress(_SweepStopped):
            as_hydra_app(train)()
    has_failures = launch.sweep is not None and launch.sweep.summarise()
    sys.exit(1 if has_failures else launch.exit_code())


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
