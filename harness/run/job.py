"""One run on one rank, from claiming the folder to the export."""

import logging
import secrets
import shlex
import sys
from collections.abc import Mapping
from contextlib import ExitStack

from torch import Tensor

from harness.diag import autoload
from harness.diag.drills.faults import Drill, receipt
from harness.diag.watchdog.watch import Watchdog
from harness.engine.checkpoints.restore import newest_whole, restore
from harness.engine.checkpoints.shelf import Shelf
from harness.engine.observer import Observer
from harness.engine.trainer import Trainer
from harness.run import provenance, resume
from harness.run.assemble import build_trainer, prepare_data
from harness.run.diagnostics import Watched, diagnostics
from harness.run.failure import JobEndedError, describe, reporting_failure
from harness.run.folder import RunFolder
from harness.run.keeper import Keeper
from harness.run.logs import logging_to
from harness.run.narrator import Narrator
from harness.run.order import Order, Outcome
from harness.run.redact import redact
from harness.run.rendezvous import join_world
from harness.run.signals import StopSignals
from harness.run.supervisor import Supervisor
from harness.world import World

log = logging.getLogger(__name__)


def run_job(order: Order) -> Outcome:
    """The cause of a bad end has been shown when this returns."""
    with StopSignals() as signals, join_world(order.config.train, order.sweep.number if order.sweep else 0) as world:
        try:
            return _Job(order, world, signals).run()
        except JobEndedError as ended:
            if world.size > 1 and world.device.type != "cpu":
                sys.exit(1)  # nothing frees a peer from a device collective but torchrun, once a rank has left
            return Outcome(ended.status, signal=ended.signal or signals.received)


class _Job:
    def __init__(self, order: Order, world: World, signals: StopSignals) -> None:
        self.order, self.config, self.world, self.signals = order, order.config, world, signals
        self.cleanup = ExitStack()
        self.narrator: Narrator | None = None
        self.keeper: Keeper | None = None  # both on rank 0 only
        self.watchdog: Watchdog | None = None

    def run(self) -> Outcome:
        try:
            with self.cleanup, reporting_failure(self.world, self.signals, self._roll_call):
                if finished := self._open_folder():
                    return finished
                trainer = self._build()
                return self._train(trainer, self._observers(trainer))
        except OSError as error:  # while closing its files, as on a full disk
            if not isinstance(error.__context__, JobEndedError):
                print(f"Error: {describe(error) or error}", file=sys.stderr, flush=True)
            raise JobEndedError(str(error)) from error

    def _open_folder(self) -> Outcome | None:
        """An outcome, if the folder holds this very run, finished."""
        world = self.world
        path, attempt = world.gather((self.order.path, secrets.token_hex(4)))[0]
        self.folder, self.machines = RunFolder(path), world.gather(provenance.hardware(world.device))
        if world.is_main:
            self.narrator = self.cleanup.enter_context(Narrator(self.order, self.folder, world))
            self.keeper = self.cleanup.enter_context(self.narrator.keeper)
        world.meet("claiming the run folder")
        finished, self.resumes = world.gather(
            (self.keeper.outcome, self.keeper.resumes) if self.keeper else (None, False)
        )[0]
        if finished:
            return finished
        self.cleanup.enter_context(logging_to(self.folder.log(world.rank)))
        log.info("Rank %d of %d: %s", world.rank, world.size, self.machines[world.rank])
        if self.config.diag.watchdog.enabled:
            self.watchdog = self.cleanup.enter_context(Watchdog(self.config.diag.watchdog, world, path, attempt))
            if self.narrator:
                self.watchdog.last_words = self.narrator.abandon
        self.commit = world.gather(self.keeper.begin(self.machines) if self.keeper else None)[0]
        return None

    def _build(self) -> Trainer:
        workshop = prepare_data(self.config, self.world)
        if self.keeper and self.narrator:
            self.keeper.record_inputs(workshop)
            self.narrator.introduce(workshop)
        if not receipt(self.config.diag.fault, self.folder.path).exists():
            self.config.diag.fault.check_run(self.world.size, workshop.steps)
        self.world.meet("checking the data")
        checkpoint = newest_whole(Shelf(self.folder.checkpoints), self.world) if self.resumes else None
        if checkpoint:
            resume.check_length(self.config, self.folder, checkpoint.step, workshop.steps)
        trainer = build_trainer(self.config, workshop)
        if checkpoint:
            restore(trainer, checkpoint)
        if self.keeper:
            self.keeper.start_from(trainer.done, trainer.steps)
        if self.watchdog:
            self.watchdog.step = trainer.done
        self.world.meet("preparing the run folder")
        return trainer

    def _observers(self, trainer: Trainer) -> list[Observer]:
        config, world = self.config, self.world
        own_autoload = autoload.record(self.order.autoload, world.rank)
        log.info("%s", line := autoload.as_line(own_autoload))
        all_autoload = world.gather(own_autoload)
        stamp = f"{redact(shlex.join([sys.argv[0], *self.order.overrides]))} commit={self.commit or 'unknown'}"
        return [
            *diagnostics(config.diag, Watched(trainer, self.folder, self.machines, stamp, line)),
            Drill(config.diag.fault, trainer, self.folder.path),
            *(own.build(world, self.folder.path) for own in config.observers.values()),
            *(self.narrator.reports(trainer.steps, trainer.done, all_autoload) if self.narrator else ()),
        ]

    def _train(self, trainer: Trainer, observers: list[Observer]) -> Outcome:
        def export(weights: Mapping[str, Tensor]) -> None:
            with self.folder.exporting() as partial:
                trainer.parallel.loss.export(weights, partial)

        for observer in observers:
            self.cleanup.enter_context(observer)
        supervisor = Supervisor(self.config, trainer, Shelf(self.folder.checkpoints), self.signals)
        self.cleanup.enter_context(supervisor)
        self.world.meet("starting its reports")
        trainer.fit(observers, export, supervisor)

        self.world.meet("reporting the last step")
        signal = next(filter(None, self.world.gather(self.signals.received)), None)
        log.info("Trained %d of %d steps.", trainer.done, trainer.steps)
        return self.world.gather(self.keeper.conclude(trainer, signal) if self.keeper else Outcome(""))[0]

    def _roll_call(self) -> str | None:
        return self.watchdog.roll_call() if self.watchdog else None
