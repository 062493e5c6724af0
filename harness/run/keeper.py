"""Rank 0's custody of the run folder: whether a job starts, continues or is done, and what `run.json` says."""

import dataclasses
import secrets
import shutil
import sys
from pathlib import Path
from typing import Any, Self

from harness.engine.device import precision
from harness.engine.trainer import Trainer
from harness.losses.config import Workshop
from harness.report.metrics_file import last_row
from harness.run import provenance, resume
from harness.run.failure import JobEndedError
from harness.run.folder import RunFolder, now
from harness.run.order import Order, Outcome
from harness.run.record import RunRecord
from harness.run.redact import redact
from harness.run.rendezvous import BACKENDS, launch_stamp
from harness.run.settings import Change
from harness.world import World


class Keeper:
    """Enter it, then call `begin`, `record_inputs`, `start_from` and `conclude`. Leaving it sets the status."""

    def __init__(self, order: Order, folder: RunFolder, world: World) -> None:
        self._order, self._config, self._folder, self._world = order, order.config, folder, world
        self._earlier: RunRecord | None = None  # the run that this job continues
        self.changes: list[Change] = []  # against that run
        self.outcome: Outcome | None = None  # known on entering if the folder holds this very run, finished

    @property
    def resumes(self) -> bool:
        return self._earlier is not None

    def __enter__(self) -> Self:
        self._folder.lock()
        try:
            self._take_folder()
        except BaseException:
            self._folder.unlock()
            raise
        return self

    def begin(self, machines: list[dict[str, Any]]) -> str | None:
        """Record what it takes to repeat the run. Returns the commit."""
        order, folder = self._order, self._folder
        code, packages = provenance.code_state(), provenance.installed_packages()
        diff = f"code-{len(self._earlier.facts['resumes']) + 1}.diff" if self._earlier else "code.diff"
        if code.diff:
            folder.write_text(diff, redact(code.diff))
        if not self._earlier:
            sweep = order.sweep and {"job": order.sweep.number, "name": order.sweep.name}
            folder.update(sweep=sweep, wandb_id=secrets.token_hex(6), resumes=[])
        folder.update(
            world_size=self._world.size,
            backend=BACKENDS[self._world.device.type],
            precision=precision(self._config.train.precision, self._world.device),
            quality=self._config.loss.quality._asdict(),
            launch=launch_stamp(),
            command=sys.argv,
            overrides=order.overrides,
            composer=dataclasses.asdict(order.composer.anchored()),
            working_directory=str(Path.cwd()),
            commit=code.commit,
            diff=diff if code.diff else None,
            versions=provenance.main_versions(packages),
            hardware=machines,
            packages=packages,
        )
        return code.commit

    def record_inputs(self, workshop: Workshop) -> None:
        splits, source = workshop.splits, workshop.source
        if self._earlier:
            resume.check_inputs(self._earlier, self.changes, source.revision, splits.fingerprint)
        self._folder.update(
            data={"fingerprint": splits.fingerprint, **splits.summary},
            model={"name": source.name, "revision": source.revision},
        )

    def start_from(self, step: int, steps: int) -> None:
        """Nothing can refuse the resume any more, so the folder may change."""
        if self._earlier is None:
            return
        facts, changed = self._earlier.facts, list(map(str, self.changes))
        before = {name: facts.get(name) for name in ("status", "error", "world_size", "commit", "diff", "versions")}
        entry = {"step": step, "world_size": self._world.size, "at": now(), "changed": changed, "before": before}
        self._folder.update(resumes=[*facts["resumes"], entry])
        self._folder.release()
        resume.rewind(self._folder, step)
        if step < steps and self._folder.export.exists():  # the attempt died in its last evaluation
            self._folder.export.rename(self._folder.path / f"export-before-resume{len(facts['resumes']) + 1}")

    def conclude(self, trainer: Trainer, signal: str | None) -> Outcome:
        counters = trainer.counters
        self._folder.update(steps=counters.step, empty_steps=counters.empty_steps, skipped_steps=counters.skipped_steps)
        if trainer.done == trainer.steps:
            self.outcome = Outcome("finished", self._quality(), signal)
        else:
            self.outcome = Outcome("stopped", None, signal)
            self._folder.update(stopped_by=signal or "train.stop_after")
        self._folder.close(self.outcome.status)  # now, since W&B may keep the job until torchrun kills it
        return self.outcome

    def fail(self, cause: str, status: str = "failed") -> None:
        if self._folder.is_written:
            self._folder.close(status, error=cause)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        folder = self._folder
        try:
            if error is not None:
                self.fail(str(error), error.status if isinstance(error, JobEndedError) else "failed")
            elif self.outcome and folder.is_written:
                is_spent = self.outcome.status == "finished" and not self._config.checkpoint.keep_finished
                if is_spent and folder.checkpoints.exists():
                    shutil.rmtree(folder.checkpoints)
        finally:
            folder.unlock()

    def _take_folder(self) -> None:
        order, folder = self._order, self._folder
        earlier = RunRecord(folder.path) if folder.has_results else None
        is_restart = earlier is not None and earlier.facts.get("launch") == launch_stamp()  # by torchrun
        if not (earlier and (order.config.resume or order.sweep or is_restart)):
            folder.claim(order.settings)
            return
        is_over = earlier.status == "finished"
        self.changes = resume.check_settings(earlier, order.settings, strict=is_over or order.sweep is not None)
        if is_over:
            self.outcome = Outcome("finished", self._quality())
        else:
            self._earlier = earlier
            folder.reopen(earlier.facts, order.settings)

    def _quality(self) -> float | None:
        return last_row(self._folder.metrics).get(self._config.loss.quality.metric)
