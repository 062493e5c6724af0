"""What Hydra does around a job: its callbacks, `.hydra/`, `hydra.job.chdir`, `hydra.job.env_set` and logging."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, configure_log, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from harness.config.command import Command
from harness.config.compose import composition_errors, escaped, interpolating
from harness.diag import autoload
from harness.errors import UserError, exit_with_error
from harness.imports import import_frozen
from harness.run.spec import JobResult, JobSpec
from harness.terminal import paths_shown_from


class HydraRuntime:
    def __init__(self, command: Command) -> None:
        self._root, self._name = command.root, command.root.hydra.job.config_name
        self._variables_from_keys = command.variables_from_keys
        with composition_errors():
            configure_log(command.root.hydra.hydra_logging, command.root.hydra.verbose)
            self.context = HydraContext(command.loader, Callbacks(command.root))

    def run(self, config: DictConfig, task: Callable[[], JobResult]) -> JobResult:
        """A launch of one job."""
        self.context.callbacks.on_run_start(config=config, config_name=self._name)
        result, returned = self._job(config, task)
        self.context.callbacks.on_run_end(config=config, config_name=self._name, job_return=returned)
        return result

    @contextmanager
    def multirun(self) -> Iterator[None]:
        self.context.callbacks.on_multirun_start(config=self._root, config_name=self._name)
        yield
        self.context.callbacks.on_multirun_end(config=self._root, config_name=self._name)

    def job(self, config: DictConfig, task: Callable[[], JobResult]) -> JobResult:
        """One job of a multirun."""
        return self._job(config, task)[0]

    def _job(self, config: DictConfig, task: Callable[[], JobResult]) -> tuple[JobResult, JobReturn]:
        results, variables = [], config.hydra.job.env_set
        with interpolating(config):
            variables.update({name: escaped(str(variables[name])) for name in self._variables_from_keys})

        def objective(_: DictConfig) -> float:
            results.append(task())
            return results[0].objective

        returned = run_job(objective, config, "hydra.runtime.output_dir", None, self.context, configure_logging=False)
        if not results:
            raise returned._return_value  # Hydra has caught it
        return results[0], returned


def train_job(job: JobSpec, folder: Path) -> JobResult:
    """Inside a job of Hydra's, in the process that trains."""
    hydra = HydraConfig.get()
    configure_log(OmegaConf.select(hydra, "job_logging"), hydra.verbose)  # type: ignore[arg-type]
    for name in logging.root.manager.loggerDict:  # `job_logging=disabled` must not take our warnings and logs away
        if name.partition(".")[0] == "harness":
            logging.getLogger(name).disabled = False
    autoload.import_torch()
    import_frozen("harness.run.job")
    from harness.run.job import run_job as train

    try:
        with paths_shown_from(job.directory):
            return train(job, folder)
    except UserError as error:  # a launcher of Hydra's would print a traceback
        exit_with_error(error)
