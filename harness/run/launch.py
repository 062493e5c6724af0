"""From a training command to checked jobs, in one pass and without torch."""

import argparse
import logging
import os
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf

from harness.config.command import Command, Point
from harness.config.compose import Composer, interpolating, override_key, override_value, resolve
from harness.config.hydra_keys import has_own_sweeper
from harness.config.record import Settings
from harness.config.sweeps import is_sweep_key
from harness.diag.autoload import AutoloadRequest
from harness.distributed.launcher import prints_for_its_node
from harness.errors import UserError
from harness.io.paths import absolute_path
from harness.io.run_folder import RunRecord
from harness.io.sweep_folder import SweepFolder
from harness.report.ranking import run_or_best_job
from harness.run import resume
from harness.run.spec import JobSpec, load_recorded_job, request_autoload, suggesting_keys

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    command: Command
    points: list[Point]  # a grid's; for a search, a few that try its values
    jobs: list[JobSpec]  # of those points
    record: RunRecord | None = None  # the run that resume=RUN or repeat=RUN names

    @property
    def hydra(self) -> DictConfig:
        return self.command.root.hydra


def load_launch(arguments: argparse.Namespace) -> Launch:
    """`arguments` come from Hydra's own parser."""
    composer = Composer(arguments.config_name, arguments.config_path, arguments.config_dir)
    overrides = arguments.overrides
    if arguments.experimental_rerun:
        raise UserError("--experimental-rerun would load a pickle. Repeat a run with `harness rerun RUN`.")
    if record := _named_run(overrides):
        if arguments.multirun:
            raise UserError("To continue a sweep, run its command again with its hydra.sweep.dir, and no resume.")
        return _recorded_launch(record, overrides, composer)

    with suggesting_keys():
        command = Command(composer, overrides, multirun=arguments.multirun or None)
        check_output_folder(overrides, sweep=command.is_sweep)
        if "autoload" in (key.name for key in command.swept):
            raise UserError("autoload cannot be swept, since a launch imports torch once. Launch once per value.")
        command.set_environment()
        asked = request_autoload(resolve(command.root, only="autoload"))
        points = command.probes() if _is_adaptive(command) else command.grid()
        jobs = [checked_job(command, command.config(each, number), asked) for number, each in enumerate(points)]
    if len({job.config.autoload for job in jobs}) > 1:
        raise UserError("autoload differs between the jobs, but a launch imports torch once. Launch once per value.")
    if not command.is_sweep:
        _refuse_sweep_keys(overrides)
    idle, meant = (f"hydra.{kind}.dir" for kind in (("run", "sweep") if command.is_sweep else ("sweep", "run")))
    if override_value(idle, overrides) and not override_value(meant, overrides) and prints_for_its_node():
        log.warning("%s has no effect on this launch. Did you mean %s?", idle, meant)
    return Launch(command, points, jobs)


def checked_job(command: Command, config: DictConfig, asked: AutoloadRequest) -> JobSpec:
    """`config` is from `command.config`."""
    with interpolating(config):
        variables = {name: config.hydra.job.env_set[name] for name in command.per_job_variables}
    with env_override(variables):
        return job_from_hydra(config, config.hydra, command.composer, asked, Path.cwd())


def job_from_hydra(
    config: DictConfig, hydra: DictConfig, composer: Composer, asked: AutoloadRequest, directory: Path
) -> JobSpec:
    """`directory` is where the launch began, which a job of Hydra's may have left."""
    typed: Any = OmegaConf.to_container(hydra.overrides.task)
    overrides, settings = [each for each in typed if not is_sweep_key(override_key(each))], resolve(config)
    with chdir(directory):
        job = JobSpec.checked(settings, overrides, composer, asked)
        return _with_absolute_paths(job, settings) if hydra.job.chdir else job


def check_output_folder(overrides: Sequence[str], *, sweep: bool) -> None:
    """Hydra creates the folder itself, and would fail with a traceback."""
    key = f"hydra.{'sweep' if sweep else 'run'}.dir"
    folder = str(override_value(key, overrides) or "outputs")
    fixed = Path(folder.partition("${")[0]).absolute()
    existing = next(path for path in (fixed, *fixed.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(f"The run cannot be written under {existing}, which is not a writable folder. Set {key}.")


def _recorded_launch(record: RunRecord, overrides: Sequence[str], composer: Composer) -> Launch:
    _refuse_sweep_keys(overrides)
    job = load_recorded_job(record, overrides, composer)
    if job.config.repeat is None:
        resume.check_settings(record, job.config, job.settings, strict=False)
    else:
        check_output_folder(overrides, sweep=False)
        if SweepFolder(_typed_path(job.config.repeat)).is_sweep:  # its best job may change
            job = JobSpec.checked(
                job.settings | {"repeat": str(record.path)}, job.overrides, job.composer, job.autoload
            )
    command = Command(job.composer, job.overrides, multirun=False)
    command.set_environment()
    job = _with_absolute_paths(job, job.settings) if command.root.hydra.job.chdir else job
    return Launch(command, [{}], [job], record)


def _with_absolute_paths(job: JobSpec, settings: Settings) -> JobSpec:
    """With `hydra.job.chdir` a job runs in its own folder, but its paths mean what they did where it was launched."""
    keys = [*resume.path_keys(settings, job.directory, job.config.loss.path_keys), "repeat"]
    settings = resume.with_absolute_paths(settings, keys, job.directory)
    return JobSpec.checked(settings, job.overrides, job.composer.absolute(), job.autoload)


def _is_adaptive(command: Command) -> bool:
    """Whether the jobs are chosen as the sweep goes."""
    kind = resolve(command.root, only="search").get("search", {}).get("kind", "grid")
    if kind != "grid" and not command.is_sweep:
        raise UserError(f"search={kind} chooses the jobs of a sweep. Put -m before the overrides.")
    is_adaptive = kind != "grid" or has_own_sweeper(command.root.hydra)
    for key in command.swept:
        if key.override.is_interval_sweep() and not is_adaptive:
            raise UserError(f"A grid cannot sweep {key.override.input_line}. List its values, or add search=optuna.")
    return is_adaptive


def _refuse_sweep_keys(overrides: Sequence[str]) -> None:
    for override in overrides:
        if is_sweep_key(override_key(override)) and override != "search=grid":
            raise UserError(f"{override} applies only to a sweep. Put -m before the overrides, or drop it.")


def _named_run(overrides: Sequence[str]) -> RunRecord | None:
    resumed, repeated = override_value("resume", overrides), override_value("repeat", overrides)
    resumes = resumed not in (None, "auto")
    if not resumes and repeated is None:
        return None
    if resumes and repeated is not None:
        raise UserError("resume=RUN continues a run, and repeat=RUN starts it anew. Drop one of them.")
    path = _typed_path(str(resumed if resumes else repeated))
    if resumes and SweepFolder(path).is_sweep:
        raise UserError(
            f"{path} is a sweep. To continue it, run its command again with its hydra.sweep.dir. To make one job "
            "longer, name that job's folder."
        )
    record = RunRecord.open(run_or_best_job(path))
    if record.checkpoint and not (resumes and record.checkpoint.is_stable):
        raise UserError(
            f"A run continues from its newest intact checkpoint. Name its folder, {record.path}; to go back "
            "further, first move the newer checkpoints away. init_from=CHECKPOINT starts a new run from any of them."
        )
    folder = override_value("hydra.run.dir", overrides)
    if resumes and folder is not None and Path(str(folder)).resolve() != record.path.resolve():
        raise UserError(f"resume={resumed} continues in its own folder. Drop hydra.run.dir={folder}.")
    return record


def _typed_path(text: str) -> Path:
    """`Path` alone would turn `./~name` into a home folder."""
    return Path(absolute_path(text, Path.cwd())).expanduser()
