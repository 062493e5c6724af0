"""Rank 0's account of a run, in `run.json`, on the console and in W&B."""

import dataclasses
import logging
import shlex
import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from harness.diag import autoload
from harness.engine.observer import Observer
from harness.losses.config import Workshop
from harness.report.console import TaskProgress, TrainingProgress, make_console, show_fields, shown_path
from harness.report.metrics_file import MetricsFile
from harness.report.wandb_run import WandbRun, choose_mode
from harness.run import provenance
from harness.run.advice import autoload_warnings, demo_size_warnings, idle_override_warnings
from harness.run.assemble import precision
from harness.run.failure import JobEndedError
from harness.run.folder import RunFolder
from harness.run.order import Order
from harness.run.redact import redact
from harness.run.rendezvous import BACKENDS
from harness.trace import listening
from harness.world import World

log = logging.getLogger(__name__)


class Narrator:
    """Enter it, then call `begin`, `introduce` and `reports`, in that order. Leaving it ends the account."""

    def __init__(self, order: Order, folder: RunFolder, world: World) -> None:
        self._order, self._config, self._folder, self._world = order, order.config, folder, world
        self._console = make_console()
        self._task_bars = ExitStack()
        self._wandb: WandbRun | None = None

    def __enter__(self) -> Self:
        self._folder.claim(self._order.settings)
        self._task_bars.enter_context(listening(self._task_bars.enter_context(closing(TaskProgress(self._console)))))
        return self

    def begin(self, machines: list[dict[str, Any]]) -> str | None:
        """Record what it takes to repeat the run. Returns the commit."""
        code, packages = provenance.code_state(), provenance.installed_packages()
        if code.diff:
            self._folder.write_text("code.diff", redact(code.diff))
        self._folder.update(
            world_size=self._world.size,
            backend=BACKENDS[self._world.device.type],
            precision=precision(self._config, self._world.device),
            command=sys.argv,
            overrides=self._order.overrides,
            working_directory=str(Path.cwd()),
            commit=code.commit,
            diff="code.diff" if code.diff else None,
            versions=provenance.main_versions(packages),
            hardware=machines,
            packages=packages,
        )
        self._wandb_mode = choose_mode(self._config.wandb)
        return code.commit

    def introduce(self, workshop: Workshop) -> None:
        config, splits, world = self._config, workshop.splits, self._world
        self._folder.update(data={"fingerprint": splits.fingerprint, **splits.summary})
        counts = [f"{len(splits.train):,} to train on", f"{len(splits.eval):,} held out"]
        counts += [f"{splits.summary[kind]:,} {kind}" for kind in ("truncated", "skipped") if splits.summary.get(kind)]
        fields = {
            "Ranks": f"{world.size} x {world.device.type}, {config.parallel.kind}, {precision(config, world.device)}",
            "Data": f"{config.data.path or 'built in'} ({', '.join(counts)})",
            "Folder": shown_path(self._folder.path),
        }
        self._console.print(f"Lockstep: {config.loss.name} on {config.model.name}", style="bold")
        show_fields(self._console, redact(fields))
        _warn(splits.summary.get("warnings", []))
        _warn(idle_override_warnings(config, self._order.overrides))
        _warn(demo_size_warnings(config, self._order.settings, self._order.composer))

    def reports(self, workshop: Workshop, autoload_records: list[dict[str, Any]]) -> list[Observer]:
        """The observers that show each step. They go after the diagnostics, whose findings they show."""
        source = workshop.source
        self._folder.update(model={"name": source.name, "revision": source.revision}, autoload=autoload_records)
        for line in dict.fromkeys(map(autoload.as_line, autoload_records)):
            self._console.print(line, style="dim")
        _warn(autoload_warnings(self._order.autoload, autoload_records))
        self._progress = TrainingProgress(self._console, workshop.steps)
        if self._wandb_mode != "disabled":
            self._wandb = self._wandb_run(autoload_records)
        return [MetricsFile(self._folder.path), *filter(None, [self._wandb]), self._progress]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._task_bars.close()
        if error is not None:
            self._folder.close(error.status if isinstance(error, JobEndedError) else "failed", error=str(error))
            return
        self._folder.close("finished")
        places = {"Run folder": shown_path(self._folder.path), "Trained model": shown_path(self._folder.export)}
        self._console.print(f"\n{self._progress.summary()}", style="bold")
        commands = self._config.loss.next_commands(shlex.quote(shown_path(self._folder.path)))
        show_fields(self._console, places | commands | (self._wandb.next_steps if self._wandb else {}))

    def _wandb_run(self, autoload_records: list[dict[str, Any]]) -> WandbRun:
        filterable = {key: autoload_records[0][key] for key in ("setting", "effective", "torch_npu_loaded")}
        settings = {
            **self._order.settings,
            "autoload": {"requested": self._config.autoload, **filterable, "records": autoload_records},
            "run": self._folder.facts("world_size", "backend", "precision", "commit", "versions", "model"),
        }
        path = self._folder.path
        group = None if self._order.sweep_number is None else path.parent.name
        name = f"{group}/{path.name}" if group else path.name
        config = dataclasses.replace(self._config.wandb, tags=redact(self._config.wandb.tags))
        clean_command = redact(sys.argv) == sys.argv
        return WandbRun(config, self._wandb_mode, path, name, group, redact(settings), record_command=clean_command)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
