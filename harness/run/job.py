"""One run on one rank, from taking the run folder to the export."""

import logging
import secrets
import shlex
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from harness.diag import autoload
from harness.diag.config import A_STRAGGLER
from harness.diag.wall_time import WallTimeRecorder
from harness.diag.watchdog.monitor import Watchdog
from harness.distributed import launcher
from harness.distributed.launcher import LAUNCHER, LauncherLostError
from harness.distributed.rendezvous import join_world
from harness.distributed.world import World, is_broken_collective
from harness.engine.checkpointing import CheckpointManager, latest_intact, restore
from harness.engine.observer import NO_REQUESTS, Observer, Requests
from harness.engine.trainer import Trainer
from harness.io.files import on_full_disk
from harness.io.requests import RequestInbox
from harness.io.run_folder import RunFolder
from harness.redaction import redact
from harness.report.files import logging_to
from harness.report.live_page import refreshing_page
from harness.run import control, provenance, resume
from harness.run.build import build_trainer, fast_paths, prepare_data
from harness.run.diagnostics import build_diagnostics
from harness.run.failure import JobEndedError, expected_message, lost_peer_message, reporting_failure
from harness.run.pruning import Pruner
from harness.run.reporter import RunReporter
from harness.run.signals import Interrupted, StopSignals
from harness.run.spec import JobResult, JobSpec
from harness.run.state import RunStateWriter
from harness.terminal import say

log = logging.getLogger(__name__)


def run_job(spec: JobSpec, path: Path) -> JobResult:
    """If the job fails, the cause has been printed by the time this returns."""
    train, number = spec.config.train, spec.sweep.number if spec.sweep else 0
    try:
        with StopSignals() as signals, join_world(train.device, train.timeout, number) as world:
            try:
                result = _JobRunner(spec, world, signals).run(path)
                # After a straggler, the first rank to exit has torchrun end the others.
                return (
                    _with_late_signal(result, world, signals) if spec.sweep or result.signal == A_STRAGGLER else result
                )
            except JobEndedError as ended:
                if world.size > 1 and world.device.type != "cpu":
                    sys.exit(1)  # only torchrun can free peers from a device collective, and it acts once a rank exits
                return JobResult(ended.status, signal=ended.signal or signals.received)
    except Interrupted as stop:  # during the rendezvous
        message, result = f"The run was {stop}.", JobResult("stopped", signal=stop.cause)
    except LauncherLostError as error:
        message, result = f"Error: {error}", JobResult("failed", signal=launcher.EXIT)
    except RuntimeError as error:
        if not is_broken_collective(error):
            raise
        say(f"Error: {lost_peer_message(error)}")
        sys.exit(1)
    if launcher.prints_for_its_node():
        say(message)
    return result


def _with_late_signal(result: JobResult, world: World, signals: StopSignals) -> JobResult:
    """One that arrived while the job closed its files and W&B must end the sweep too, on every rank."""
    signals.deferred = True
    try:
        world.barrier("closing its files")
        received = next(filter(None, world.gather_all(signals.received)), None)
    except RuntimeError as error:
        if not is_broken_collective(error):
            raise
        raise JobEndedError("a rank could not close its files") from error
    return result._replace(signal=received or result.signal)


class _JobRunner:
    def __init__(self, spec: JobSpec, world: World, signals: StopSignals) -> None:
        self.spec, self.config, self.world, self.signals = spec, spec.config, world, signals
        self.cleanup = ExitStack()
        self.state: RunStateWriter | None = None  # on rank 0 only
        self.reporter: RunReporter | None = None  # likewise
        self.requests: control.UserRequests | None = None  # likewise
        self.watchdog: Watchdog | None = None
        self.pruner: Pruner | None = None

    def run(self, path: Path) -> JobResult:
        try:
            with (
                self.cleanup,
                reporting_failure(self.world, self.signals, path, self._find_lost_rank),
                LAUNCHER.on_exit(self.signals.request),
            ):
                if finished := self._open_folder(path):
                    return finished
                trainer = self._build()
                return self._train(trainer, self._observers(trainer))
        except OSError as error:  # while closing its files, as on a full disk
            if ended := JobEndedError.behind(error):
                raise ended from None
            say(f"Error: {expected_message(error, path) or error}")
            self.world.close_connections()
            raise JobEndedError(str(error)) from error

    def _open_folder(self, path: Path) -> JobResult | None:
        """Returns a result if the folder already holds this run, finished."""
        world, cleanup = self.world, self.cleanup
        path, self.attempt = world.broadcast((path, secrets.token_hex(4)))
        self.folder, self.machines = RunFolder(path), world.gather_all(provenance.hardware(world.device))
        world.channel.fallback = self.folder.logs / f"channel-{self.attempt}"
        if world.is_main:
            state = RunStateWriter(self.spec, self.folder, world, [machine["host"] for machine in self.machines])
            self.reporter = cleanup.enter_context(RunReporter(self.spec, state, world))
            self.state = cleanup.enter_context(state)
        world.barrier("claiming the run folder")
        finished, self.resumes = world.broadcast(
            (self.state.result, self.state.resumes) if self.state else (None, False)
        )
        if finished:
            return finished
        cleanup.enter_context(logging_to(self.folder.log(world.rank)))
        log.info("Rank %d of %d: %s", world.rank, world.size, self.machines[world.rank])
        if world.is_main:
            inbox = cleanup.enter_context(RequestInbox(self.folder.control))
            self.requests = control.UserRequests(inbox, self.folder.diag)
        if (diag := self.config.diag).watchdog.enabled:
            self.watchdog = cleanup.enter_context(Watchdog(diag.watchdog, world, self.folder.diag, self.folder.logs))
            self.watchdog.drill = diag.fault
            if self.reporter:
                self.watchdog.on_abort = self.reporter.abort
        self.commit = world.broadcast(self.state.record_launch(self.machines) if self.state else None)
        if settled := world.broadcast(self.state.data_settings() if self.state else None):
            self.config = replace(self.config, data=replace(self.config.data, **settled))
        return None

    def _build(self) -> Trainer:
        config, world, fault = self.config, self.world, self.config.diag.fault
        initial = self.state.record_initial_weights() if self.state else None
        world.barrier("checking init_from")
        initial, named_step = world.broadcast((initial, self.state.named_step if self.state else None))
        pinned = world.broadcast(self.state.pinned_companions() if self.state else None)
        context = prepare_data(config, world, pinned=pinned)
        if self.state and self.reporter:
            self.state.record_inputs(context)
            self.reporter.print_header(context)
        if not self.folder.diag.drill_marker(fault.kind).exists():
            fault.check_run(world.size, context.steps)
        world.barrier("checking the data")
        checkpoint = latest_intact(self.folder.checkpoints, world, named_step) if self.resumes else None
        if self.state and self.state.extends:
            resume.check_longer(config, self.state.extends, checkpoint, context.steps)
        world.barrier("checking the run's length")
        if checkpoint:
            resume.check_length(config, self.folder, checkpoint, context.steps)
        trainer = build_trainer(config, context, initial)
        if self.state:
            self.state.record_companions(context.source)
        world.barrier("checking the other models")
        if checkpoint:
            restore(trainer, checkpoint)
        if self.state:
            self.state.record_resume(trainer)
            if any(model.exports_float32 for model in trainer.loss.trainable_models().values()):
                message = (
                    "The export will be in float32, which SGLang and vLLM may serve as float16. To serve it, use %s."
                )
                log.warning(message, "`harness export RUN --dtype bfloat16`")
            paths = fast_paths(trainer.loss, world.device)
            self.state.writer.update(fast_paths={path.name: path.enabled for path in paths})
        if self.watchdog:
            self.watchdog.step = trainer.done
        world.barrier("preparing the run folder")
        return trainer

    def _observers(self, trainer: Trainer) -> list[Observer]:
        config, world = self.config, self.world
        own_autoload = autoload.record(self.spec.autoload, world.rank)
        log.info("%s", line := autoload.as_line(own_autoload))
        all_autoload = world.gather_all(own_autoload)
        stamp = f"{shlex.join(redact([sys.argv[0], *self.spec.overrides]))} commit={self.commit or 'unknown'}"
        stop = partial(self.signals.request, A_STRAGGLER)
        if self.spec.sweep and self.spec.sweep.cutoffs:
            recorded = self.folder.last_metrics() if world.is_main and trainer.done else {}
            self.pruner = Pruner(self.spec.sweep.cutoffs, world, recorded)
        return [
            *([WallTimeRecorder(self.folder, self.spec.started, self.state.earlier_seconds)] if self.state else ()),
            *build_diagnostics(config, trainer, self.folder.diag, self.machines, stamp, line, stop),
            *filter(None, [self.requests, self.pruner]),
            *(plugin.build(world, self.folder.path) for plugin in config.observers.values()),
            *(self.reporter.observers(trainer.steps, trainer.done, all_autoload) if self.reporter else ()),
        ]

    def _train(self, trainer: Trainer, observers: list[Observer]) -> JobResult:
        config, world = self.config, self.world

        def export(weights: Mapping[str, Tensor]) -> None:
            assert self.state is not None
            with self.state.writer.exporting() as folder:
                trainer.loss.export(weights, folder)

        def stop_on_full_disk() -> None:
            assert self.state is not None
            self.state.writer.release_reserve()  # for the records of this step and the next
            self.signals.request("a full disk")

        def requested() -> Requests:
            asked = self.requests.take() if self.requests else NO_REQUESTS
            return asked._replace(stop=asked.stop or self.signals.received is not None)

        if self.state:
            self.cleanup.enter_context(on_full_disk(stop_on_full_disk))
            if config.diag.live_page.enabled:
                self.cleanup.enter_context(refreshing_page(self.folder.path, self.folder.log(0)))
        for observer in observers:
            self.cleanup.enter_context(observer)
        checkpoints = CheckpointManager(
            trainer,
            self.folder.checkpoints,
            config.checkpoint,
            spare=self.folder.checkpoints.spare(config.data.cache_root(), self.attempt),
            quality=config.loss.quality,
            stop_after=config.train.stop_after,
            requested=requested,
        )
        self.signals.deferred = True
        self.cleanup.enter_context(checkpoints)
        world.barrier("starting its reports")
        is_exported = world.broadcast(self.folder.export.is_dir())  # by an attempt that died before it had ended
        trainer.fit(observers, None if is_exported else export, checkpoints)

        world.barrier("reporting the last step")
        signal = next(filter(None, world.gather_all(self.signals.received)), None)
        log.info("Trained %d of %d steps.", trainer.done, trainer.steps)
        otherwise = control.STOPPED_BY if self.requests and self.requests.has_stopped else "train.stop_after"
        pruned = self.pruner.reason if self.pruner else None
        result = self.state.record_end(trainer, signal, otherwise, pruned) if self.state else JobResult("")
        return world.broadcast(result)

    def _find_lost_rank(self) -> str | None:
        return self.watchdog.find_lost_rank() if self.watchdog else None
