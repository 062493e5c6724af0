"""Straggler reports and the watchdog for a transformers or TRL `Trainer`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from harness.diag.watchdog.status import training_stack
from harness.engine.observer import StepRecord
from harness.integrations.loop import LoopDiagnostics
from harness.report.wandb_rows import media_of
from harness.report.wandb_run import send_alerts
from harness.trace import progress, scope

__all__ = ["LockstepCallback"]


class LockstepCallback(TrainerCallback):
    """`Trainer(..., callbacks=[LockstepCallback("outputs/diag")])`. It takes the arguments of `LoopDiagnostics`.

    A `Trainer` fetches a step's batches before `on_step_begin`, so a step is timed from the end of whatever came
    before it: the last step, or the logging, evaluation or save after that.
    """

    def __init__(self, folder: str | Path, **settings: Any) -> None:
        self._diagnostics = LoopDiagnostics(folder, **settings)
        self._diagnostics.is_training = _is_training
        self._run, self._step, self._phase = ExitStack(), ExitStack(), ExitStack()  # from the outermost inwards
        self._is_running, self._phase_name = False, ""  # no name outside a step
        self._work = 0

    @property
    def report(self) -> dict[str, Any] | None:
        """On rank 0, the latest line of `stragglers.jsonl`."""
        return self._diagnostics.report

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._end()  # a `train()` that raised has called no `on_train_end`
        self._diagnostics.model = model = parts["model"]
        self._diagnostics.continue_after(state.global_step)
        self._run.enter_context(self._diagnostics)
        if embeddings := _input_embeddings(model):
            self._run.enter_context(embeddings.register_forward_pre_hook(torch.compiler.disable(self._count_work)))
        self._is_running = True

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._enter_phase("passes")

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._enter_phase("optimizer")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._leave_step()
        record = StepRecord(step=state.global_step, work=self._work or 1)
        self._diagnostics.complete(record)
        if state.is_world_process_zero and "wandb" in (args.report_to or ()):
            _log_to_wandb(record)
        self._begin_next(args, state, control)

    def _begin_next(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Opens the scope of what the `Trainer` does next. It logs, evaluates and saves in that order."""
        if self._phase_name in ("passes", "optimizer"):  # a loss that logs by itself
            return
        self._leave_step()
        if not self._is_running:
            return
        due = {"observe": control.should_log, "evaluate": control.should_evaluate, "checkpoint": control.should_save}
        if activity := next(filter(due.__getitem__, due), None):
            self._step.enter_context(scope(activity))
        elif not control.should_training_stop:
            if watchdog := self._diagnostics.watchdog:
                watchdog.step = state.global_step
            self._step.enter_context(scope("step"))
            self._work, self._phase_name = 0, "data"
            self._enter_phase("data")

    on_epoch_begin = on_log = on_evaluate = on_save = _begin_next

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._leave_step()

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        progress("Evaluating", 1, 1)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._end()

    def _enter_phase(self, name: str) -> None:
        self._phase.close()
        if self._phase_name:
            self._phase_name = name
            self._phase.enter_context(scope(name))

    def _leave_step(self) -> None:
        self._phase_name = ""
        self._phase.close()
        self._step.close()

    def _end(self) -> None:
        self._is_running = False
        self._leave_step()
        self._run.close()

    def _count_work(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        """Tokens with their padding, or pixels."""
        self._work += sum(each.numel() for each in inputs[:1])


def _is_training() -> bool:
    return any("/transformers/trainer.py:" in frame for frame in training_stack())


def _input_embeddings(model: nn.Module) -> nn.Module | None:
    """None for a model that names none, whose steps then count as equal work."""
    try:
        return model.get_input_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None


def _log_to_wandb(record: StepRecord) -> None:
    if not (run := getattr(sys.modules.get("wandb"), "run", None)):
        return
    if row := {**record.numbers, **media_of(record)}:
        run.log({**row, "train/global_step": record.step})  # the axis that transformers gives every metric
    send_alerts(run, record)
