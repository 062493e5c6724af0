"""Reports a run on the console, to W&B and in `report.html`. It runs on rank 0."""

import logging
import shlex
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from harness.config.compose import resume_command
from harness.config.record import flattened, list_changes
from harness.diag import autoload
from harness.diag.config import A_STRAGGLER, not_reached, too_short_note
from harness.distributed.rendezvous import launch_stamp
from harness.distributed.tensors import precision
from harness.distributed.world import World
from harness.engine.observer import Observer
from harness.errors import plural
from harness.io.files import out_of_space
from harness.losses.config import BuildContext
from harness.report.closing import closing_fields
from harness.report.console import TrainingProgress, make_console, show_fields, showing_tasks
from harness.report.files import MetricsFile
from harness.report.wandb_run import UPLOAD, Identity, WandbRun, choose_mode
from harness.run import warnings
from harness.run.spec import JobSpec
from harness.run.state import RunStateWriter
from harness.terminal import command_line, pasteable, shown_path

log = logging.getLogger(__name__)

_MAX_WANDB_ROWS = 100_000


class RunReporter:
    """Enter it before the `RunStateWriter`, so that the summary prints after run.json is final."""

    def __init__(self, spec: JobSpec, state: RunStateWriter, world: World) -> None:
        self._spec, self._config, self._state, self._folder, self._world = spec, spec.config, state, state.folder, world
        self._console = make_console()
        self._task_bars = ExitStack()
        self._wandb: WandbRun | None = None

    def __enter__(self) -> Self:
        self._wandb_mode = choose_mode(self._config.wandb)
        self._task_bars.enter_context(showing_tasks(self._console))
        return self

    def print_header(self, context: BuildContext) -> None:
        config, splits, world = self._config, context.splits, self._world
        held_out = splits.summary.get("eval_examples", len(splits.eval))
        trained = splits.mixture.epoch_size if splits.mixture else len(splits.train)
        counts = [f"{trained:,} to train on", f"{held_out:,} held out"]
        counts += [f"{splits.summary[kind]:,} {kind}" for kind in ("truncated", "skipped") if splits.summary.get(kind)]
        source = config.data.describe() or splits.summary.get("source", "built in")
        dtype = precision(config.train.precision, world.device)
        fields = {
            "Ranks": f"{world.size} x {world.device.type}, {config.parallel.kind}, {dtype}",
            "Data": f"{source} ({', '.join(counts)})",
            "Folder": shown_path(self._folder.path),
        }
        if config.diag.fault.kind:
            fields["Drill"] = config.diag.fault.description
        if initial := self._state.initial:
            fields["Starts from"] = f"step {initial.weights.step}, in {shown_path(Path(initial.origin))}"
            _warn(warnings.other_model_warnings(initial.revision, context.source.revision, config))
        if config.model.text_keys and (new := context.source.new_rows):
            fields["Vocabulary"] = (
                f"{new.size:,}, with {plural(len(new.pieces), 'token')} that the model has yet to learn"
            )
        self._console.print(f"Lockstep: {config.loss.name} on {config.model.name}", style="bold")
        show_fields(self._console, fields)
        _warn(splits.summary.get("warnings", []))
        _warn(filter(None, [self._state.data_change]))
        if config.resume == "auto" and launch_stamp()["name"] in str(self._folder.path):
            _warn(["resume=auto continues in hydra.run.dir, which by default is new for each launch. Set it too."])
        _warn(warnings.idle_override_warnings(config, self._spec.overrides))
        _warn(warnings.demo_size_warnings(config, self._spec.settings, self._spec.composer))

    def observers(self, steps: int, done: int, autoload_records: list[dict[str, Any]]) -> list[Observer]:
        """The observers that report each step. They must follow the diagnostics, whose findings they show."""
        self._state.writer.update(autoload=autoload_records)
        for line in dict.fromkeys(map(autoload.as_line, autoload_records)):
            self._console.print(line, style="dim")
        _warn(warnings.autoload_warnings(self._spec.autoload, autoload_records))
        if self._state.resumes:
            start = f"Resuming after step {done}" if done else "Starting again, as no checkpoint had been saved"
            if self._state.writer.metadata["resumes"][-1]["before"]["status"] == "killed":
                start = f"The last launch was killed. {start}"
            changes = self._state.changes
            self._console.print(f"{start}, with {list_changes(changes)}." if changes else f"{start}.")
        if extends := self._state.extends:
            _warn(warnings.retraining_warnings(done, extends.metadata["steps"], self._state.named_step))
        _warn(warnings.rate_warnings(self._config, self._folder, self._state.rate_before, done, steps))
        self._progress = TrainingProgress(
            self._console, steps, self._config.loss.quality.metric, self._folder.read_metrics()
        )
        self._wandb = self._wandb_run()
        if self._wandb and steps > _MAX_WANDB_ROWS * self._config.log.every:
            every = -(-steps // _MAX_WANDB_ROWS)
            _warn([f"W&B advises fewer than {_MAX_WANDB_ROWS:,} rows for a run. Set log.every={every} or more."])
        return [MetricsFile(self._folder), *filter(None, [self._wandb]), self._progress]

    def abort(self, cause: str) -> None:
        """Called on the watchdog's thread, while the training thread is stuck."""
        self._state.record_failure(cause)
        self._write_page()
        if self._wandb:
            self._wandb.finish(failed=True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._task_bars.close()
        if not self._state.writer.has_written:
            if error is None:
                has_finished = self._state.result and self._state.result.status == "finished"
                state = (
                    "has finished already" if has_finished else "was stopped by a straggler, whose host is still in it"
                )
                self._console.print(f"The run in {shown_path(self._folder.path)} {state}.")
            return
        page = self._write_page()
        if error is None:
            result = self._state.result
            if result and result.status == "finished" and result.quality is None:
                _warn(warnings.quality_warnings(self._config, self._folder.last_metrics()))
            self._print_summary(page)
        elif self._wandb is None and self._spec.sweep and (never_started := self._wandb_run()):
            never_started.__enter__().finish(failed=True)  # or the dashboard would not show this job at all

    def _write_page(self) -> dict[str, str]:
        try:
            from harness.report.page.run import write_run_report

            return {"Report": shown_path(write_run_report(self._folder))}
        except Exception as error:  # it must not hide how the run itself ended
            is_known = out_of_space(error) and self._state.writer.metadata.get("status") == "failed"
            log.log(
                logging.INFO if is_known else logging.WARNING,
                "report.html could not be written (%s: %s).",
                type(error).__name__,
                error,
            )
            return {}

    def _print_summary(self, page: dict[str, str]) -> None:
        run, metadata = shown_path(self._folder.path), self._state.writer.metadata
        fields = {**closing_fields(self._folder), "Run folder": run, **page}
        if self._config.diag.fault.kind:
            fields = {"Drill": self._config.diag.fault.description, **fields}
        if metadata["status"] == "finished":
            headline = self._progress.summary()
            has_adapter = self._config.adapter.enabled
            fields |= {"Trained adapter" if has_adapter else "Trained model": shown_path(self._folder.export)}
            commands = self._config.loss.next_commands(shlex.quote(run))
            if has_adapter:
                commands = {"Make a model of it": command_line("harness", "export", run, "--merge")}
            fields |= {label: pasteable(command) for label, command in commands.items()}
        elif metadata["status"] == "pruned":
            headline = "The trial was pruned: {stopped_by}.".format_map(metadata)
        else:
            headline = "The run was stopped by {stopped_by}. Step {steps} is saved.".format_map(metadata)
            if metadata["stopped_by"] == A_STRAGGLER:
                fields |= {"Hosts to exclude": shown_path(self._folder.diag.exclude_hosts)}
            fields |= {"Continue": resume_command(self._folder.path)}
        if note := too_short_note(not_reached(flattened(self._spec.settings), metadata["steps"])):
            self._console.print(note, style="dim")
        self._console.print(f"\n{headline}", style="bold")
        in_wandb = self._wandb.next_steps if self._wandb else {}
        by_the_sweep = [UPLOAD] if self._spec.sweep else []  # which prints one command for all its jobs
        show_fields(self._console, fields | {label: in_wandb[label] for label in in_wandb if label not in by_the_sweep})

    def _wandb_run(self) -> WandbRun | None:
        folder, metadata = self._folder, self._state.writer.metadata
        if self._wandb_mode == "disabled" or "wandb_id" not in metadata:
            return None
        identity = Identity.of(folder.path, metadata, self._spec.settings)
        resumes, quality = self._state.resumes, self._config.loss.quality
        return WandbRun(
            self._config.wandb,
            self._wandb_mode,
            folder.path,
            identity,
            resumes=resumes,
            quality=quality,
            every=self._config.log.every,
        )


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        log.warning("%s", message)
