"""Decides whether a job starts, continues or has finished, and keeps `run.json` up to date. It runs on rank 0."""

import dataclasses
import secrets
import shutil
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from harness.config.record import ConfigChange, diff_settings
from harness.data.config import TextConfig
from harness.diag import wall_time
from harness.diag.config import A_STRAGGLER
from harness.diag.stragglers.actions import excluded_hosts
from harness.distributed.rendezvous import BACKENDS, launch_stamp
from harness.distributed.tensors import precision
from harness.distributed.world import World
from harness.engine.trainer import Trainer
from harness.errors import UserError
from harness.io.checkpoints import Checkpoint
from harness.io.run_folder import RunFolder, RunRecord
from harness.io.run_writer import RunFolderWriter, timestamp
from harness.losses.config import BuildContext
from harness.models.source import ModelSource
from harness.run import provenance, resume
from harness.run.failure import JobEndedError
from harness.run.spec import JobResult, JobSpec
from harness.run.weights import InitialWeights


class RunStateWriter:
    """Entering it locks the folder. The `record_` methods follow in order, and leaving it sets the final status."""

    def __init__(self, spec: JobSpec, folder: RunFolder, world: World, hosts: Sequence[str] = ()) -> None:
        self._spec, self._config, self._world, self._hosts = spec, spec.config, world, hosts
        self.folder, self.writer = folder, RunFolderWriter(folder)
        self._earlier: RunRecord | None = None  # the run that this job continues
        self.changes: list[ConfigChange] = []  # against that run
        self.initial: InitialWeights | None = None
        self.rate_before: float | None = None  # of the step that this job goes on from, in this run or another
        self.data_change: str | None = None  # if the same data is now read differently
        self.earlier_seconds: dict[str, float] = {}  # the wall time of earlier launches
        self.result: JobResult | None = None  # set on entering if this launch has nothing to train

    @property
    def resumes(self) -> bool:
        return self._earlier is not None

    @property
    def extends(self) -> RunRecord | None:
        """The finished run that this job makes longer."""
        return self._earlier if self._earlier and self._earlier.status == "finished" else None

    @property
    def named_step(self) -> int | None:
        """Of the checkpoint that `resume` names. A launch that torchrun restarts goes on from the newest instead."""
        named = Checkpoint.at(Path(self._config.resume or "").expanduser())
        return named.step if named and self._earlier and not _is_restart(self._earlier) else None

    def __enter__(self) -> Self:
        self.writer.lock()
        try:
            self._open()
        except BaseException:
            self.writer.unlock()
            raise
        return self

    def record_launch(self, machines: list[dict[str, Any]]) -> str | None:
        """Record what it takes to repeat the run. Returns the commit."""
        spec, writer = self._spec, self.writer
        code, packages = provenance.code_state(), provenance.installed_packages()
        attempt = len(self._earlier.metadata["resumes"]) + 1 if self._earlier else 0
        diff = writer.write_diff(code.diff, attempt) if code.diff else None
        if not self._earlier:
            sweep = spec.sweep and {"job": spec.sweep.number, "name": spec.sweep.name}
            writer.update(sweep=sweep, wandb_id=(spec.agent and spec.agent.run_id) or secrets.token_hex(6), resumes=[])
            if spec.agent and spec.agent.sweep_id:
                writer.update(wandb_agent=dataclasses.asdict(spec.agent))
        writer.update(
            world_size=self._world.size,
            backend=BACKENDS[self._world.device.type],
            precision=precision(self._config.train.precision, self._world.device),
            quality=self._config.loss.quality._asdict(),
            launch=launch_stamp(),
            command=sys.argv,
            overrides=spec.overrides,
            composer=dataclasses.asdict(spec.composer.absolute()),
            working_directory=str(spec.directory),
            commit=code.commit,
            diff=diff,
            versions=provenance.main_versions(packages),
            hardware=machines,
            packages=packages,
        )
        return code.commit

    def data_settings(self) -> dict[str, Any]:
        """The keys of `data` that are settled only now, for all ranks alike: by the earlier run, or by today's date."""
        data, earlier = self._config.data, self._earlier
        if not isinstance(data, TextConfig):
            return {}
        today = datetime.fromisoformat(self.writer.metadata["started"]).astimezone().date().isoformat()
        settled: dict[str, Any] = {"template_date": data.template_date or (earlier and earlier.template_date) or today}
        if earlier:
            kept = resume.with_old_defaults(earlier, self._spec.settings, self._spec.overrides)["data"]
            settled |= {key: getattr(TextConfig, key) for key in self._spec.settings["data"].keys() - kept.keys()}
        return settled

    def record_initial_weights(self) -> InitialWeights | None:
        config = self._config
        if config.init_from:
            earlier = self._earlier or (RunRecord.open(Path(config.repeat)) if config.repeat else None)
            self.initial = InitialWeights.find(config.init_from, earlier)
            self.writer.update(init_from=self.initial.as_metadata())
        return self.initial

    def record_inputs(self, context: BuildContext) -> None:
        splits, source = context.splits, context.source
        if self._earlier:
            self.data_change = resume.check_inputs(self._earlier, self.changes, source.revision, splits)
        self.writer.update(
            data={"fingerprint": splits.fingerprint, **splits.summary},
            model={"name": source.name, "revision": source.revision},
        )

    def pinned_companions(self) -> dict[str, dict[str, str]]:
        earlier = self._earlier or (RunRecord.open(Path(self._config.repeat)) if self._config.repeat else None)
        return earlier.companions if earlier else {}

    def record_companions(self, source: ModelSource) -> None:
        records = source.companion_records()
        if self._earlier and (change := resume.changed_companion(self._earlier, records)):
            raise UserError(f"{change} Put it back, or start a new run.")
        self.writer.update(companions=records)

    def record_resume(self, trainer: Trainer) -> None:
        """Call it once nothing can refuse the resume any more, since it changes the folder."""
        self.writer.set_reserve_aside()
        step, checkpoints = trainer.done, self.folder.checkpoints
        self.rate_before = self.folder.rate_at(step) if step else self.initial.rate if self.initial else None
        if self.initial and not checkpoints.initial.exists():  # each resume needs them, for `Loss.start`
            self.initial.weights.link_to(checkpoints.initial)
        if self._earlier is None:
            return
        earlier, changed = self._earlier.metadata, list(map(str, self.changes))
        before = {name: earlier.get(name) for name in ("status", "error", "world_size", "commit", "diff", "versions")}
        before |= {"status": "killed"} if before["status"] == "running" else {}  # this job holds the lock now
        entry = {"step": step, "world_size": self._world.size, "at": timestamp(), "changed": changed, "before": before}
        entry |= {"data": self.data_change} if self.data_change else {}
        self.writer.update(resumes=[*earlier["resumes"], entry])
        if self.extends:
            self.writer.keep_finished_records()
        for newer in (each for each in checkpoints.checkpoints() if each.step > step):
            checkpoints.set_aside(newer, "superseded")
        # From step 0, its evaluation is repeated too. An attempt may have died after its export.
        recorded = step - 1 if trainer.unreported or not step else step
        self.earlier_seconds = wall_time.before_resume(self.folder, step)
        self.writer.commit_resume(recorded, keep_export=step == trainer.steps)

    def record_end(self, trainer: Trainer, signal: str | None, otherwise: str, pruned: str | None) -> JobResult:
        """A run that ends early was `pruned` for that reason, or stopped by `signal`, or else by `otherwise`."""
        counters = trainer.counters
        ending: dict[str, Any] = {
            "steps": counters.step,
            "empty_steps": counters.empty_steps,
            "skipped_steps": counters.skipped_steps,
        }
        if trainer.done == trainer.steps:
            self.result = JobResult("finished", self._quality(), signal)
        else:
            self.result = JobResult("pruned" if pruned else "stopped", None, signal)
            ending["stopped_by"] = pruned or signal or otherwise
        self.writer.close(self.result.status, **ending)  # now, since W&B's upload may last until torchrun kills the job
        return self.result

    def record_failure(self, cause: str, status: str = "failed") -> None:
        if self.writer.has_written:
            self.writer.close(status, error=cause)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_over = self.result is not None and self.result.status in ("finished", "pruned") and self.writer.has_written
        try:
            if ended := JobEndedError.behind(error):
                self.record_failure(str(ended), ended.status)
            elif error is not None:
                self.record_failure(str(error))
            elif is_over:
                self.folder.checkpoints.discard_rescued()
                if not self._config.checkpoint.keep_finished and self.folder.checkpoints.path.exists():
                    shutil.rmtree(self.folder.checkpoints.path)
        finally:
            self.writer.unlock()

    def _open(self) -> None:
        spec = self._spec
        earlier = RunRecord.open(self.folder.path) if self.folder.has_results else None
        is_restart = earlier is not None and _is_restart(earlier)
        if not (earlier and (spec.config.resume or spec.sweep or is_restart)):
            self.writer.create(spec.settings)
            return
        was_slow = is_restart and earlier.metadata.get("stopped_by") == A_STRAGGLER
        if was_slow and set(self._hosts).intersection(excluded_hosts(self.folder.diag)):
            self.result = JobResult("stopped", None, A_STRAGGLER)  # torchrun restarts after any exit status but 0
            return
        settings = resume.with_old_defaults(earlier, spec.settings, spec.overrides)
        goes_on = spec.config.resume not in (None, "auto") and resume.changes_length(
            diff_settings(earlier.settings, settings)
        )
        finished = earlier.status == "finished" and not goes_on
        self.changes = resume.check_settings(earlier, spec.config, settings, strict=finished or bool(spec.sweep))
        if finished:
            self.result = JobResult("finished", self._quality())
        else:
            self._earlier = earlier
            self.writer.reopen(earlier.metadata, settings)

    def _quality(self) -> float | None:
        return self.folder.last_metrics().get(self._config.loss.quality.metric)


def _is_restart(earlier: RunRecord) -> bool:
    """Whether torchrun has restarted the launch that wrote it."""
    return earlier.metadata.get("launch") == launch_stamp()
