"""Rank 0's account of a run: on the console, in W&B and in `report.html`."""

import dataclasses
import logging
import shlex
import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any, Self

from harness.diag import autoload
from harness.engine.device import precision
from harness.engine.observer import Observer
from harness.losses.config import Workshop
from harness.report.console import TaskProgress, TrainingProgress, make_console, show_fields, shown_path
from harness.report.metrics_file import MetricsFile, last_row
from harness.report.wandb_mode import choose_mode
from harness.report.wandb_run import Identity, WandbRun
from harness.run.advice import autoload_warnings, demo_size_warnings, idle_override_warnings, quality_warnings
from harness.run.folder import RunFolder
from harness.run.keeper import Keeper
from harness.run.order import Order
from harness.run.overrides import as_override
from harness.run.redact import redact
from harness.run.rendezvous import launch_stamp
from harness.run.settings import listed
from harness.trace import listening
from harness.world import World

log = logging.getLogger(__name__)


class Narrator:
    """Enter it before its `keeper`, so that its last words come once the folder is closed."""

    def __init__(self, order: Order, folder: RunFolder, world: World) -> None:
        self._order, self._config, self._folder, self._world = order, order.config, folder, world
        self.keeper = Keeper(order, folder, world)
        self._console = make_console()
        self._task_bars = ExitStack()
        self._wandb: WandbRun | None = None

    def __enter__(self) -> Self:
        self._wandb_mode = choose_mode(self._config.wandb)
        self._task_bars.enter_context(listening(self._task_bars.enter_context(closing(TaskProgress(self._console)))))
        return self

    def introduce(self, workshop: Workshop) -> None:
        config, splits, world = self._config, workshop.splits, self._world
        held_out = splits.summary.get("eval_examples", len(splits.eval))
        counts = [f"{len(splits.train):,} to train on", f"{held_out:,} held out"]
        counts += [f"{splits.summary[kind]:,} {kind}" for kind in ("truncated", "skipped") if splits.summary.get(kind)]
        source = config.data.path or splits.summary.get("source", "built in")
        products = precision(config.train.precision, world.device)
        fields = {
            "Ranks": f"{world.size} x {world.device.type}, {config.parallel.kind}, {products}",
            "Data": f"{source} ({', '.join(counts)})",
            "Folder": shown_path(self._folder.path),
        }
        self._console.print(f"Lockstep: {config.loss.name} on {config.model.name}", style="bold")
        show_fields(self._console, redact(fields))
        _warn(splits.summary.get("warnings", []))
        if config.resume == "auto" and launch_stamp()["name"] in str(self._folder.path):
            _warn(["resume=auto continues in hydra.run.dir, which by default is new for each launch. Set it too."])
        _warn(idle_override_warnings(config, self._order.overrides))
        _warn(demo_size_warnings(config, self._order.settings, self._order.composer))

    def reports(self, steps: int, done: int, autoload_records: list[dict[str, Any]]) -> list[Observer]:
        """The observers that show each step. They go after the diagnostics, whose findings they show."""
        self._folder.update(autoload=autoload_records)
        for line in dict.fromkeys(map(autoload.as_line, autoload_records)):
            self._console.print(line, style="dim")
        _warn(autoload_warnings(self._order.autoload, autoload_records))
        if self.keeper.resumes:
            words = f"Resuming after step {done}" if done else "Starting again, as no checkpoint had been saved"
            self._console.print(f"{words}, with {listed(self.keeper.changes)}." if self.keeper.changes else f"{words}.")
        self._progress = TrainingProgress(self._console, steps, self._config.loss.quality.metric)
        self._wandb = self._wandb_run()
        return [MetricsFile(self._folder.path), *filter(None, [self._wandb]), self._progress]

    def abandon(self, verdict: str) -> None:
        """For the watchdog's thread, while the training thread is stuck."""
        self.keeper.fail(verdict)
        self._write_page()
        if self._wandb:
            self._wandb.finish(failed=True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._task_bars.close()
        if not self._folder.is_written:
            if error is None:
                self._console.print(f"The run in {shown_path(self._folder.path)} has finished already.")
            return
        page = self._write_page()
        if error is None:
            outcome = self.keeper.outcome
            if outcome and outcome.status == "finished" and outcome.quality is None:
                _warn(quality_warnings(self._config, last_row(self._folder.metrics)))
            self._say_what_next(page)
        elif self._wandb is None and self._order.sweep and (never_started := self._wandb_run()):
            never_started.__enter__().finish(failed=True)  # or the dashboard would not show this job at all

    def _write_page(self) -> dict[str, str]:
        try:
            from harness.report.page import write_run_report

            return {"Report": shown_path(write_run_report(self._folder.path))}
        except Exception as error:  # it must not hide how the run itself ended
            log.warning("report.html could not be written (%s: %s).", type(error).__name__, error)
            return {}

    def _say_what_next(self, page: dict[str, str]) -> None:
        run, facts = shown_path(self._folder.path), self._folder.facts("status", "steps", "stopped_by")
        fields = {"Run folder": run, **page}
        if facts["status"] == "finished":
            headline = self._progress.summary()
            fields |= {"Trained model": shown_path(self._folder.export)}
            fields |= self._config.loss.next_commands(shlex.quote(run))
        else:
            headline = "The run was stopped by {stopped_by}. Step {steps} is saved.".format_map(facts)
            fields |= {"Continue": f"harness train {shlex.quote(as_override('resume', run))}"}
        self._console.print(f"\n{headline}", style="bold")
        show_fields(self._console, fields | (self._wandb.next_steps if self._wandb else {}))

    def _wandb_run(self) -> WandbRun | None:
        folder, facts = self._folder, self._folder.facts("sweep", "autoload", "wandb_id")
        if self._wandb_mode == "disabled" or "wandb_id" not in facts:
            return None
        sweep, records = facts["sweep"], facts.get("autoload", [])
        filterable = {key: each[key] for each in records[:1] for key in ("setting", "effective", "torch_npu_loaded")}
        settings = {
            **self._order.settings,
            "autoload": {"requested": self._config.autoload, **filterable, "records": records},
            "run": folder.facts("world_size", "backend", "precision", "commit", "versions", "model"),
        }
        identity = Identity(
            id=facts["wandb_id"],
            name=sweep["name"] if sweep else folder.path.name,
            group=folder.path.resolve().parent.name if sweep else None,
            job_type=self._config.loss.name,
            config=redact(settings),
        )
        config = dataclasses.replace(self._config.wandb, tags=redact(self._config.wandb.tags))
        options = {"resumes": self.keeper.resumes, "record_command": redact(sys.argv) == sys.argv}
        run = WandbRun(config, self._wandb_mode, folder.path, identity, **options)
        metric, higher_is_better = self._config.loss.quality
        run.best[metric] = "max" if higher_is_better else "min"
        return run


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
