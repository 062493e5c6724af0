"""One job's checked config, from overrides or from a run's record, and its result. Imports no torch."""

import copy
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness.config.check import check
from harness.config.compose import Composer, UnknownOverrideError, override_key, override_value, without_demo
from harness.config.record import Settings, copy_value, rebase
from harness.config.sweeps import SWEEP_SECTIONS
from harness.config.targets import TARGET, find_target
from harness.diag import autoload
from harness.diag.autoload import AutoloadRequest
from harness.errors import UserError
from harness.io.run_folder import RunRecord
from harness.losses.config import LossConfig
from harness.redaction import remember
from harness.report.wandb_agent import Agent
from harness.run import resume
from harness.run.config import Config
from harness.run.pruning import Cutoffs


class SweepJob(NamedTuple):
    number: int
    name: str  # the overrides that differ between jobs
    cutoffs: Cutoffs | None = None  # of a search's trial


@dataclass(frozen=True)
class JobSpec:
    """All that one job is started with."""

    config: Config
    settings: Settings  # the same, as plain containers
    overrides: list[str]
    composer: Composer
    autoload: AutoloadRequest
    sweep: SweepJob | None = None
    agent: Agent | None = None  # if the environment names this job's W&B run
    directory: Path = field(default_factory=Path.cwd)  # of the launch; `hydra.job.chdir` leaves it
    started: float = field(default_factory=time.monotonic, compare=False)

    @classmethod
    def checked(
        cls,
        settings: Settings,
        overrides: Sequence[str],
        composer: Composer,
        asked: AutoloadRequest | None = None,
        *,
        checks_data: bool = True,
    ) -> "JobSpec":
        remember(settings)
        asked = asked or request_autoload(settings)  # first, since a user's `_target_` may import torch
        composer.extend_import_path()
        config = check(Config, settings)
        (config if checks_data else config.model).check_paths()
        own = {key: value for key, value in settings.items() if key not in SWEEP_SECTIONS}
        return cls(config, own, list(overrides), composer, asked)


class JobResult(NamedTuple):
    status: str  # finished, stopped, pruned or failed; or refused, of a sweep in which rank 0 found a mistake
    quality: float | None = None  # the loss's quality metric, at the end
    signal: str | None = None  # a stop signal that reached any rank, or a like cause; it ends a sweep
    error: str | None = None  # of a job whose process died, and so may have recorded none

    @property
    def objective(self) -> float:
        """What the job returns to Hydra's callbacks."""
        return math.nan if self.quality is None else self.quality


def load_job(overrides: Sequence[str], composer: Composer | None = None) -> JobSpec:
    """For a command that takes the overrides of training, but starts no run."""
    composer = composer or Composer()
    with suggesting_keys():
        settings = composer.compose(overrides)
    if settings.get("resume") not in (None, "auto") or settings.get("repeat"):
        raise UserError("resume=RUN and repeat=RUN apply only to training. Give the run's own overrides instead.")
    return JobSpec.checked(settings, overrides, composer)


def load_config(overrides: Sequence[str], composer: Composer | None = None) -> Config:
    return load_job(overrides, composer).config


def load_recorded_job(
    record: RunRecord,
    overrides: Sequence[str],
    composer: Composer | None = None,
    *,
    trains: bool = True,
    checks_data: bool = True,
) -> JobSpec:
    """A run's recorded config, with `overrides` on top."""
    if "overrides" not in record.metadata:
        raise UserError(f"The run in {record.path} ended before it recorded its command. Start it again.")
    if composer is None or composer == Composer():
        composer = Composer(**record.metadata["composer"])
    typed = override_value("autoload", overrides)
    request_autoload(record.settings if typed is None else {"autoload": typed})  # composing may import torch
    per_attempt = (*resume.ATTEMPT_KEYS, "hydra")
    old = [each for each in record.metadata["overrides"] if not override_key(each).startswith(per_attempt)]
    added = {override_key(each) for each in old if each.startswith("+")}  # no config file has these, so they need `+`
    new = [f"++{each}" if each.partition("=")[0] in added else each for each in overrides]
    merged = with_overrides(old, new)
    with suggesting_keys(), without_demo():  # or naming a moved model would change other keys too
        base, wanted = composer.compose(old), composer.compose(merged)

    def rebased(recorded: Settings) -> Settings:
        settings = rebase(recorded, base, wanted)
        for key in [*resume.ATTEMPT_KEYS, *map(override_key, overrides)]:
            copy_value(key, wanted, settings)  # also where it equals today's default
        return settings

    asked = request_autoload(rebased(record.settings))  # before `_portable` imports the loss's `_target_`
    settings = rebased(_portable(record, same_model=wanted["model"]["name"] == record.settings["model"]["name"]))
    settings = resume.with_old_defaults(record, settings, overrides)
    if "template_date" in settings["data"]:
        settings["data"]["template_date"] = settings["data"]["template_date"] or record.template_date
    if not trains:  # so that their code need not be at hand
        settings |= {"observers": {}, "optim": Composer().compose([])["optim"]}
    elif override_value("resume", overrides) and "optim.warmup" not in map(override_key, overrides):
        settings = resume.with_warmup_kept(record, settings)
    resume.restore_hidden(record, settings, overrides, wanted)
    return JobSpec.checked(settings, merged, composer, asked, checks_data=checks_data)


def with_overrides(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Each key once. A new choice of `parallel` or `target` drops the old one's keys, which it may lack."""
    chosen = {"parallel", "target"}.intersection(map(override_key, new))
    old = [each for each in old if not override_key(each).startswith(tuple(f"{group}." for group in chosen))]
    return list({override_key(override): override for override in [*old, *new]}.values())


def _portable(record: RunRecord, *, same_model: bool) -> Settings:
    """The recorded config, with the model pinned to its revision, and with paths that hold in this directory."""
    settings = copy.deepcopy(record.settings)
    if Path.cwd() != record.working_directory:
        loss = find_target(LossConfig, settings["loss"][TARGET], f"loss.{TARGET}")
        paths = resume.recorded_path_keys(record, getattr(loss, "path_keys", LossConfig.path_keys))
        settings = resume.with_absolute_paths(settings, paths, record.working_directory)
    if record.hub_commit:
        settings["model"]["revision"] = record.hub_commit if same_model else None
    return settings


def request_autoload(settings: Settings) -> AutoloadRequest:
    switch = settings.get("autoload")
    return autoload.request(switch if isinstance(switch, bool) else None)


@contextmanager
def suggesting_keys() -> Iterator[None]:
    try:
        yield
    except UnknownOverrideError as error:
        check(Config, error.settings)  # raises with the nearest valid key, unless the key only lacks its `+`
        raise
