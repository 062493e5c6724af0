"""The one training loop."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import torch

from harness.data.batch import Batch
from harness.data.loader import Loader, RankBatches
from harness.data.plan import Plan
from harness.distributed.parallel import Parallel
from harness.distributed.tensors import autocast, move
from harness.distributed.world import World
from harness.engine.export import Export, try_export
from harness.engine.loss import AnyLoss, Step
from harness.engine.metrics import MetricAccumulator, StepCounts, StepMeans, step_loss
from harness.engine.nonfinite import trace_source
from harness.engine.observer import Control, Counters, Findings, Observer, StepRecord
from harness.engine.optim import Optimizer
from harness.errors import UserError
from harness.trace import scope

_NO_CONTROL = Control()


@dataclass(frozen=True)
class DataFeed:
    plan: Plan
    loader: Loader


@dataclass
class Trainer:
    parallel: Parallel[AnyLoss]
    optimizer: Optimizer
    training: DataFeed
    held_out: DataFeed
    steps: int
    eval_every: int  # 0: only at the start and the end
    seed: int
    dtype: torch.dtype  # of matrix products; the optimiser's weights stay float32
    skip_limit: int = 0  # non-finite steps in a row that are skipped before the run fails
    counters: Counters = field(default_factory=Counters)
    eval_sets: Mapping[str, DataFeed] = field(default_factory=dict)
    unreported: StepRecord | None = None  # of step `done`, if the launch that trained it failed in its export
    batch: Batch | None = None  # the micro-batch that is running, or in which the step failed

    @property
    def loss(self) -> AnyLoss:
        return self.parallel.module

    @property
    def world(self) -> World:
        return self.parallel.world

    @property
    def done(self) -> int:
        return self.counters.step

    def fit(self, observers: Sequence[Observer], export: Export | None = None, control: Control = _NO_CONTROL) -> None:
        """Train from `done` to `steps`, unless `control` stops it at a step's end."""
        if self.done == 0:
            untrained = StepRecord()
            untrained.include(self.evaluate(0), "eval/")
            _notify(untrained, observers)
        if self.unreported:
            self._end_step(self.unreported, observers, export, control)
        with closing(self.training.loader.iterate(self.training.plan.steps(self.steps, after=self.done))) as shares:
            for number in range(self.done + 1, self.steps + 1):
                record = self.train_step(number, shares, control)
                self._end_step(record, observers, export, control)
                if control.save_or_stop(record):
                    break

    def _end_step(
        self, record: StepRecord, observers: Sequence[Observer], export: Export | None, control: Control
    ) -> None:
        if record.step == self.steps:
            # The export comes first, so that an evaluation that fails does not lose the trained model.
            if export and (cause := try_export(self.parallel, export)):
                control.export_failed(record, cause)
            record.include(self.last_evaluation(), "eval/")
        elif record.requests.evaluate or (self.eval_every and record.step % self.eval_every == 0):
            record.include(self.evaluate(record.step), "eval/")
        _notify(record, observers)

    def train_step(self, number: int, shares: Iterator[RankBatches], control: Control = _NO_CONTROL) -> StepRecord:
        metrics, skipped, started = MetricAccumulator(self.training.loader.mixture), None, time.perf_counter()
        with scope("step"):
            with scope("data"):
                share = next(shares)
            step = self.step_at(number, share)
            counts = self.accumulate(step, share, metrics)
            with scope("optimizer"):
                # The step's only host sync. All ranks read the same sums, so all decide alike.
                means = metrics.means(step.world, control.requests(), self.optimizer.clip())
                if not math.isfinite(sum(means.terms.values()) + means.grad_norm):
                    skipped = self._skip_or_raise(step, share, metrics)
                elif counts.is_empty:
                    self.counters.empty_steps += 1
                else:
                    self.update(step)
                self.optimizer.zero_grad(free=not self.parallel.keeps_gradients)
        self.counters.step = number
        record = self._record(step, share, counts, means)
        record.numbers |= {"train/grad_norm": means.grad_norm, "time/step": time.perf_counter() - started}
        record.alerts += [skipped] if skipped else []
        return record

    def accumulate(
        self, step: Step, share: RankBatches, metrics: MetricAccumulator, *, reduce: bool = True
    ) -> StepCounts:
        """Forward and backward on this rank's micro-batches. With `reduce`, gradients are then summed over ranks."""
        parallel, world, precision = self.parallel, step.world, autocast(step.world.device, self.dtype)
        loader = (self.training if step.training else self.held_out).loader
        fillers = parallel.micro_batches_to_run(len(share.batches)) - len(share.batches)
        batches = share.batches + [loader.filler] * fillers if fillers else share.batches

        with scope("prepare"), torch.no_grad(), precision, parallel.computing():
            prepared = self.loss.prepare(batches, step)
            counts = StepCounts.reduce(batches, prepared, world)
            metrics.expect(counts)

        for position, (batch, ready) in enumerate(zip(batches, prepared, strict=True), start=1):
            self.batch = batch
            with parallel.micro_batch(last=reduce and position == len(batches)):
                with scope("forward"), precision:
                    output = parallel.wrapped(move(ready.inputs, world.device))
                    metrics.add(output, real=not batch.is_filler)
                    metrics.add_to_source(batch, ready, output)
                if step.training:
                    with scope("backward"):
                        parallel.backward(step_loss(output.terms, counts, real=not batch.is_filler))
        self.batch = None
        return counts

    def update(self, step: Step) -> None:
        self.optimizer.step(step)
        self.parallel.reshard()
        with torch.no_grad():
            self.loss.after_update(step)
        self.counters.skipped_in_a_row = 0

    def evaluate(self, number: int) -> Findings:
        step, findings = self.step_at(number), Findings()
        with scope("evaluate"), torch.no_grad():
            self.loss.eval()
            findings.numbers = self._held_out_means(step, self.held_out)
            for name, feed in self.eval_sets.items():
                findings.include(Findings(self._held_out_means(step, feed)), f"{name}/")
            with self.parallel.computing():
                findings.include(self.loss.evaluate(step), "")
            self.parallel.reshard()
            self.loss.train()
        return findings

    def _held_out_means(self, step: Step, feed: DataFeed) -> dict[str, float]:
        metrics, examples = MetricAccumulator(), 0.0
        for share in feed.loader.iterate(feed.plan.epoch(0)):
            examples += self.accumulate(step, share, metrics).data["examples"]
        return {**metrics.means(self.world).as_numbers(), "examples": round(examples)} if metrics.has_weight else {}

    def last_evaluation(self) -> Findings:
        findings, step = self.evaluate(self.steps), self.step_at(self.steps)

        @torch.no_grad()
        def conclude(weights: Mapping[str, torch.Tensor]) -> None:
            findings.include(self.loss.conclude(weights, step, findings.numbers), "")

        with scope("evaluate"):
            self.parallel.with_full_state_dict(conclude, "the last evaluation")
        return findings

    def step_at(self, number: int, share: RankBatches | None = None) -> Step:
        """The training step of this share, or without one the evaluation after `number` steps."""
        epoch = share.epoch if share else 0
        return Step(number, self.steps, epoch, self.seed, training=share is not None, world=self.world)

    def _record(self, step: Step, share: RankBatches, counts: StepCounts, means: StepMeans) -> StepRecord:
        numbers = {
            **{f"train/{name}": value for name, value in means.as_numbers().items()},
            **{f"data/{name}": round(value) for name, value in counts.data.items()},
            "train/lr": self.optimizer.rate(step),
            "train/empty_steps": self.counters.empty_steps,
            "train/skipped_steps": self.counters.skipped_steps,
            "data/epoch": share.epoch,
            "data/rank_imbalance": max(counts.work) * step.world.dp_size / (sum(counts.work) or 1.0),
        }
        return StepRecord(
            numbers,
            step=step.number,
            epoch=share.epoch,
            indices=share.indices,
            work=counts.work[step.world.dp_rank],
            dealt=share.dealt,
            load_seconds=share.seconds,
            requests=means.requests,
        )

    def _skip_or_raise(self, step: Step, share: RankBatches, metrics: MetricAccumulator) -> str:
        """Count a non-finite step and say where it came from, or raise after too many in a row."""

        def replay() -> None:
            self.accumulate(step, share, MetricAccumulator(), reduce=False)

        source = trace_source(self.parallel, share, metrics.own_terms(), replay)
        self.counters.skipped_steps += 1
        self.counters.skipped_in_a_row += 1
        if self.counters.skipped_in_a_row <= self.skip_limit:
            return f"Step {step.number} was skipped on all ranks.\n{source}."
        raise UserError(
            f"{source}, at step {step.number}. Training stopped before the update, as train.skip_limit="
            f"{self.skip_limit} is used up. Lower optim.lr, try train.precision=fp32, or look at those examples."
        )


def _notify(record: StepRecord, observers: Sequence[Observer]) -> None:
    with scope("observe"):
        for observer in observers:
            observer.on_step(record)
