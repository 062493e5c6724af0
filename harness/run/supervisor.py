"""Decides between steps when the run saves and when it stops."""

import time
from functools import partial
from typing import Self

from harness.engine.checkpoints.saver import Saver
from harness.engine.checkpoints.shelf import Shelf
from harness.engine.control import Control, Votes
from harness.engine.observer import StepRecord
from harness.engine.trainer import Trainer
from harness.run.config import Config
from harness.run.signals import StopSignals

_LAST_SAVE_SECONDS = 15.0  # that a failed job waits for a save under way; torchrun allows 30 in all


class Supervisor(Control):
    def __init__(self, config: Config, trainer: Trainer, shelf: Shelf, signals: StopSignals) -> None:
        self._settings, self._stop_after = config.checkpoint, config.train.stop_after
        self._trainer, self._signals = trainer, signals
        metric, higher_is_better = config.loss.quality
        prune = partial(shelf.prune, self._settings.keep, metric, higher_is_better=higher_is_better)
        self._saver = Saver(trainer, shelf, prune)
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        self._signals.deferred = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._saver.join(_LAST_SAVE_SECONDS)

    def votes(self) -> Votes:
        minutes = self._settings.minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        return Votes(stop=bool(self._signals.received or self._saver.failure), save=overdue)

    def save_or_stop(self, record: StepRecord, votes: Votes) -> bool:
        settings, is_last = self._settings, record.step == self._trainer.steps
        stops = not is_last and (votes.stop or record.step == self._stop_after)
        due = votes.save or (settings.every > 0 and record.step % settings.every == 0)
        if stops or (due and (settings.keep_finished or not is_last)):
            self._saver.save({name: value for name, value in record.numbers.items() if name.startswith("eval/")})
            self._saved_at = time.monotonic()
        if stops or is_last:
            self._saver.wait()
        return stops
