"""A sweep whose jobs are started or chosen by one of Hydra's plug-ins, such as submitit's launcher."""

import math
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf, read_write

from harness.config.compose import Composer, as_override, escaped, override_key
from harness.config.hydra_keys import has_own_launcher, has_own_sweeper
from harness.diag import autoload
from harness.diag.autoload import AutoloadRequest
from harness.errors import UserError, exit_with_error
from harness.io.sweep_folder import SweepFolder
from harness.redaction import redact
from harness.report.console import make_console
from harness.run.hydra_job import HydraRuntime, train_job
from harness.run.launch import Launch, job_from_hydra
from harness.run.spec import JobResult, SweepJob
from harness.sweep.jobs import Job, entry_of

# Each sweeper's key for its direction, with the values that minimise and maximise.
_DIRECTIONS = {
    "direction": ("minimize", "maximize"),  # Optuna
    "optim.maximize": ("false", "true"),  # Nevergrad
    "ax_config.experiment.minimize": ("true", "false"),
}


class _SweepStopped(BaseException):
    """Not an `Exception`, after which Hydra would start the next job."""


def uses_plugins(launch: Launch) -> bool:
    return has_own_launcher(launch.hydra) or has_own_sweeper(launch.hydra)


def check_plugins(launch: Launch) -> None:
    config = launch.jobs[0].config
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError(
            "Under torchrun every rank would run this launcher or sweeper by itself. Start it with `python` or "
            "`harness train`; for several ranks a job, use submitit with hydra.launcher.tasks_per_node. "
            "search=optuna and sweep.ranks_per_job work under torchrun."
        )
    if config.search.kind != "grid" or config.sweep.ranks_per_job or config.sweep.start_method != "auto":
        raise UserError(
            "search=optuna and the keys of `sweep` are for jobs on the launch's own ranks. Drop them, or drop "
            "hydra/launcher and hydra/sweeper."
        )
    for name in launch.command.variables_from_keys:
        raise UserError(
            f"hydra.job.env_set.{name} refers to a key of the job, which Hydra's launchers cannot resolve. "
            "Use ${hydra:job.num}, or drop hydra/launcher and hydra/sweeper."
        )
    metric, higher = config.loss.quality
    for key, values in _DIRECTIONS.items():
        found = OmegaConf.select(launch.hydra.sweeper, key)
        if found is not None and str(getattr(found, "name", found)).lower() != values[higher]:
            raise UserError(
                f"A {'higher' if higher else 'lower'} {metric} is better, but the sweeper would seek the opposite. "
                f"Set hydra.sweeper.{key}={values[higher]}, or use search=optuna."
            )


def time_limit(hydra: DictConfig) -> str | None:
    if not _is_submitit(hydra):
        return None
    then = "queues again" if hydra.launcher.get("max_num_timeout") else "stops; see hydra.launcher.max_num_timeout"
    return f"{hydra.launcher.timeout_min} minutes, at which a job saves and {then}"


def run_with_plugins(
    launch: Launch, hydra: HydraRuntime, folder: SweepFolder, jobs: Sequence[Job] | None
) -> list[JobResult]:
    """A sweeper chooses its own `jobs`. Returns the results of those that ran in this process."""
    command, first = launch.command, launch.jobs[0]
    pinned = as_override("hydra.sweep.dir", str(folder.path))  # or a ${now:...} in it would be resolved again
    root = command.root
    root.hydra.sweep.dir = escaped(str(folder.path))
    root.hydra.overrides.hydra.append(pinned)
    fixed = [override_key(each) for each in command.task_overrides({})]
    task = _Task(
        first.composer.absolute(),
        first.autoload,
        first.directory,
        fixed_keys=set(fixed) - {key.name for key in command.swept},
        planned={job.folder.resolve(): SweepJob(job.number, job.name) for job in jobs or ()},
    )
    plugins, arguments = Plugins.instance(), {"hydra_context": hydra.context, "task_function": task, "config": root}
    with suppress(_SweepStopped), _guarding_pickles(folder, launch):
        if jobs is None:
            plugins.instantiate_sweeper(**arguments).sweep(command.task_overrides({}))  # type: ignore[arg-type]
        elif jobs:
            inside = (as_override("hydra.sweep.subdir", str(job.folder.relative_to(folder.path))) for job in jobs)
            batch = [[*command.task_overrides(job.point), own] for job, own in zip(jobs, inside, strict=True)]
            size = root.hydra.sweeper.get("max_batch_size") or len(batch)
            launcher = plugins.instantiate_launcher(**arguments)  # type: ignore[arg-type]
            for start in range(0, len(batch), size):
                for returned in launcher.launch(batch[start : start + size], initial_job_idx=start):
                    _ = returned.return_value  # raises what a job raised
    return task.results


@dataclass
class _Task:
    """submitit pickles it, so it holds no `Config`, which may refer to a user's class."""

    composer: Composer
    autoload: AutoloadRequest
    directory: Path
    fixed_keys: set[str]
    planned: dict[Path, SweepJob]  # by folder; empty under a sweeper
    results: list[JobResult] = field(default_factory=list)

    def __call__(self, composed: DictConfig) -> float:
        hydra: DictConfig = HydraConfig.get()  # type: ignore[assignment]
        if _is_submitit(hydra) and "RANK" not in os.environ:
            from submitit.helpers import TorchDistributedEnvironment

            TorchDistributedEnvironment().export(set_cuda_visible_devices=False)  # the variables that torchrun sets
        autoload.keep_transformers_from_loading(self.autoload)
        folder = Path(hydra.runtime._get_node("output_dir")._value())
        differing = [each for each in hydra.overrides.task if override_key(each) not in self.fixed_keys]
        number = int(hydra.job.num)
        job = self.planned.get(folder.resolve()) or SweepJob(number, entry_of(number, differing, "").name)
        with read_write(hydra):
            hydra.job.num = job.number
        try:
            spec = job_from_hydra(composed, hydra, self.composer, self.autoload, self.directory)
        except UserError as error:
            exit_with_error(UserError(f"Job {job.number}: {error}"))
        if os.environ.get("RANK", "0") == "0":
            make_console().print(f"\nJob {job.number}: {job.name}", style="bold")
        self.results.append(result := train_job(replace(spec, sweep=job), folder))

        if (result.status, result.signal) == ("stopped", "SIGUSR2") and hydra.launcher.get("max_num_timeout"):
            signal.raise_signal(signal.SIGUSR2)  # now that the job is saved, for submitit's own handler
        if result.signal and not has_own_launcher(hydra):  # whose jobs each have a process of their own
            raise _SweepStopped
        if result.quality is None and not self.planned:  # a NaN would end a sweeper's study
            return -math.inf if spec.config.loss.quality.higher_is_better else math.inf
        return result.objective


@contextmanager
def _guarding_pickles(folder: SweepFolder, launch: Launch) -> Iterator[None]:
    """submitit hands a job its config in a pickle. One with a secret is private, and deleted after the sweep."""
    given = [[job.settings, job.overrides] for job in launch.jobs]
    if not _is_submitit(launch.hydra) or redact(given) == given:
        yield
        return
    folder.submitit.mkdir(mode=0o700, parents=True, exist_ok=True)
    yield  # after an error, jobs in the queue may still need them
    for path in folder.submitit.rglob("*.pkl"):
        path.unlink()


def _is_submitit(hydra: DictConfig) -> bool:
    return "submitit" in hydra.launcher._target_
