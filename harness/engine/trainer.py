"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import torch

from harness.data.loader import Loader, Share
from harness.data.plan import Plan
from harness.engine.control import Control, Counters, Votes
from harness.engine.device import autocast, move
from harness.engine.findings import Findings
from harness.engine.loss import Step
from harness.engine.nonfinite import trace_source
from harness.engine.observer import Observer, StepRecord
from harness.engine.optim import Optimizer
from harness.engine.parallel import Parallel
from harness.engine.tally import Means, StepCounts, Tally, step_loss
from harness.errors import UserError
from harness.trace import scope

Export = Callable[[Mapping[str, torch.Tensor]], None]  # takes the whole weights, on rank 0
_UNATTENDED = Control()


@dataclass(frozen=True)
class Feed:
    plan: Plan
    loader: Loader


@dataclass
class Trainer:
    parallel: Parallel
    optimizer: Optimizer
    training: Feed
    held_out: Feed
    steps: int
    eval_every: int  # 0: only at the start and the end
    seed: int
    dtype: torch.dtype  # of matrix products; weights stay float32
    skip_limit: int = 0  # non-finite steps in a row that are skipped before the run fails
    counters: Counters = field(default_factory=Counters)

    @property
    def done(self) -> int:
        return self.counters.step

    def fit(self, observers: Sequence[Observer], export: Export | None = None, control: Control = _UNATTENDED) -> None:
        """Train from `done` to `steps`, unless `control` stops it at a step's end."""
        if self.done == 0:
            untrained = StepRecord()
            untrained.include(self.evaluate(0), "eval/")
            _show(untrained, observers)
        with closing(self.training.loader.shares(self.training.plan.steps(self.steps, after=self.done))) as shares:
            for number in range(self.done + 1, self.steps + 1):
                record, votes = self.train_step(number, shares, control)
                if number == self.steps:
                    if export:  # first, so that an evaluation that fails does not cost the trained model
                        self.parallel.lend_weights(export, "exporting the model")
                    record.include(self.last_evaluation(), "eval/")
                elif self.eval_every and number % self.eval_every == 0:
                    record.include(self.evaluate(number), "eval/")
                _show(record, observers)
                if control.save_or_stop(record, votes):
                    break

    def train_step(
        self, number: int, shares: Iterator[Share], control: Control = _UNATTENDED
    ) -> tuple[StepRecord, Votes]:
        tally, skipped, started = Tally(), None, time.perf_counter()
        with scope("step"):
            with scope("data"):
                share = next(shares)
            step = self.step_at(number, share)
            counts = self.accumulate(step, share, tally)
            with scope("optimizer"):
                norm = self.optimizer.clip()
                # The step's one wait for the device. All ranks read the same sums, so all decide alike.
                means = tally.means(step.world, control.votes())
                grad_norm = norm.item()
                if not math.isfinite(sum(means.terms.values()) + grad_norm):
                    skipped = self._skip_or_give_up(step, share, tally)
                elif counts.is_empty:
                    self.counters.empty_steps += 1
                else:
                    self.update(step)
                self.optimizer.zero_grad()
        self.counters.step = number
        record = self._record(step, share, counts, means)
        record.numbers |= {"train/grad_norm": grad_norm, "time/step": time.perf_counter() - started}
        record.alerts += [skipped] if skipped else []
        return record, means.votes

    def accumulate(self, step: Step, share: Share, tally: Tally, *, reduce: bool = True) -> StepCounts:
        """Run this rank's share of a step. With `reduce`, the whole step's gradient is then on every rank."""
        parallel, world, products = self.parallel, step.world, autocast(step.world.device, self.dtype)
        loader = (self.training if step.training else self.held_out).loader
        fillers = parallel.micro_batches_to_run(len(share.batches)) - len(share.batches)
        batches = share.batches + [loader.filler] * fillers if fillers else share.batches

        with scope("prepare"), torch.no_grad(), products:
            prepared = parallel.loss.prepare(batches, step)
            counts = StepCounts.pool(batches, prepared, world)
            tally.expect(counts)

        for place, (batch, ready) in enumerate(zip(batches, prepared, strict=True), start=1):
            with parallel.micro_batch(last=reduce and place == len(batches)):
                with scope("forward"), products:
                    output = parallel.forward(move(ready.inputs, world.device))
                    tally.add(output, real=not batch.is_filler)
                if step.training:
                    with scope("backward"):
                        parallel.backward(step_loss(output.terms, counts, real=not batch.is_filler))
        return counts

    def update(self, step: Step) -> None:
        self.optimizer.step(step)
        self.parallel.release_gathered()
        with torch.no_grad():
            self.parallel.loss.after_update(step)
        self.counters.skipped_in_a_row = 0

    def evaluate(self, number: int) -> Findings:
        loss, world, tally = self.parallel.loss, self.parallel.world, Tally()
        step, findings, examples = self.step_at(number), Findings(), 0.0
        with scope("evaluate"), torch.no_grad():
            loss.eval()
            for share in self.held_out.loader.shares(self.held_out.plan.epoch(0)):
                examples += self.accumulate(step, share, tally).data["examples"]
            if tally.has_weight:
                findings.numbers = {**tally.means(world).as_numbers(), "examples": round(examples)}
            findings.include(loss.evaluate(step), "")
            loss.train()
        return findings

    def last_evaluation(self) -> Findings:
        findings, step = self.evaluate(self.steps), self.step_at(self.steps)

        @torch.no_grad()
        def conclude(weights: Mapping[str, torch.Tensor]) -> None:
            findings.include(self.parallel.loss.conclude(weights, step, findings.numbers), "")

        self.parallel.lend_weights(conclude, "the last evaluation")
        return findings

    def step_at(self, number: int, share: Share | None = None) -> Step:
        """The training step of this share, or without one the evaluation after `number` steps."""
        epoch = share.epoch if share else 0
        return Step(number, self.steps, epoch, self.seed, training=share is not None, world=self.parallel.world)

    def _record(self, step: Step, share: Share, counts: StepCounts, means: Means) -> StepRecord:
        numbers = {
            **{f"train/{name}": value for name, value in means.as_numbers().items()},
            **{f"data/{name}": round(value) for name, value in counts.data.items()},
            "train/lr": self.optimizer.rate(step),
            "train/empty_steps": self.counters.empty_steps,
            "train/skipped_steps": self.counters.skipped_steps,
            "data/epoch": share.epoch,
            "data/rank_imbalance": max(counts.work) * step.world.size / (sum(counts.work) or 1.0),
        }
        work = counts.work[step.world.rank]
        return StepRecord(numbers, step=step.number, epoch=share.epoch, indices=share.indices, work=work)

    def _skip_or_give_up(self, step: Step, share: Share, tally: Tally) -> str:
        """Count a non-finite step and say where it came from, or give up after too many."""

        def replay() -> None:
            self.accumulate(step, share, Tally(), reduce=False)

        source = trace_source(self.parallel, share, tally.own_terms(), replay)
        self.counters.skipped_steps += 1
        self.counters.skipped_in_a_row += 1
        if self.counters.skipped_in_a_row <= self.skip_limit:
            return f"Step {step.number} was skipped on all ranks.\n{source}."
        raise UserError(
            f"{source}, at step {step.number}. Training stopped before the update, as train.skip_limit="
            f"{self.skip_limit} is used up. Lower optim.lr, try train.precision=fp32, or look at those examples."
        )


def _show(record: StepRecord, observers: Sequence[Observer]) -> None:
    with scope("observe"):
        for observer in observers:
            observer.on_step(record)
