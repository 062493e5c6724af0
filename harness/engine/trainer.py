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
from harness.engine.device import move
from harness.engine.findings import Findings
from harness.engine.loss import Step
from harness.engine.nonfinite import trace_source
from harness.engine.observer import Observer, StepRecord
from harness.engine.optim import Optimizer
from harness.engine.parallel import Parallel
from harness.engine.tally import StepCounts, Tally, step_loss
from harness.errors import UserError
from harness.trace import scope

Export = Callable[[Mapping[str, torch.Tensor]], None]  # takes the whole weights, on rank 0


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
    control: Control = field(default_factory=Control)
    counters: Counters = field(default_factory=Counters)

    @property
    def done(self) -> int:
        return self.counters.step

    def fit(self, observers: Sequence[Observer], export: Export | None = None) -> None:
        """Train from `done` to `steps`, unless `control` stops it at a step's end."""

        def show(record: StepRecord) -> None:
            with scope("observe"):
                for observer in observers:
                    observer.on_step(record)

        if self.done == 0:
            show(StepRecord().including(self.evaluate(0), "eval/"))
        with closing(self.training.loader.shares(self.training.plan.steps(self.steps, after=self.done))) as shares:
            for number in range(self.done + 1, self.steps + 1):
                record, votes = self.train_step(number, shares)
                if number == self.steps:
                    record.include(self.finish(export), "eval/")
                elif self.eval_every and number % self.eval_every == 0:
                    record.include(self.evaluate(number), "eval/")
                show(record)
                if not self.control.carry_on(record, votes):
                    break

    def train_step(self, number: int, shares: Iterator[Share]) -> tuple[StepRecord, Votes]:
        world, loader, counters = self.parallel.world, self.training.loader, self.counters
        record, tally, started = StepRecord(step=number), Tally(), time.perf_counter()
        with scope("step"):
            with scope("data"):
                share = next(shares)
            step = self.training_step(number, share)
            counts = self.accumulate(step, share, loader, tally)
            with scope("optimizer"):
                norm = self.optimizer.clip()
                # The step's one wait for the device. All ranks read the same sums, so all decide alike.
                means, grad_norm = tally.means(world, self.control.votes()), norm.item()
                if not math.isfinite(sum(means.terms.values()) + grad_norm):
                    record.alerts.append(self._skip(step, share, tally))
                elif counts.is_empty:
                    counters.empty_steps += 1
                else:
                    self.update(step)
                self.optimizer.zero_grad()
        counters.step = number

        record.epoch, record.indices, record.work = share.epoch, share.indices, counts.work[world.rank]
        record.numbers = {
            **{f"train/{name}": value for name, value in means.as_numbers().items()},
            **{f"data/{name}": round(value) for name, value in counts.data.items()},
            "train/grad_norm": grad_norm,
            "train/lr": self.optimizer.rate(step),
            "train/empty_steps": counters.empty_steps,
            "train/skipped_steps": counters.skipped_steps,
            "data/epoch": share.epoch,
            "data/rank_imbalance": max(counts.work) * world.size / (sum(counts.work) or 1.0),
            "time/step": time.perf_counter() - started,
        }
        return record, Votes(*map(bool, means.votes))

    def accumulate(self, step: Step, share: Share, loader: Loader, tally: Tally, *, reduce: bool = True) -> StepCounts:
        """Run this rank's share of a step. In training, the whole step's gradient is then on every rank."""
        parallel, world = self.parallel, self.parallel.world
        autocast = torch.autocast(world.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
        fillers = parallel.micro_batches_to_run(len(share.batches)) - len(share.batches)
        batches = share.batches + [loader.filler] * fillers if fillers else share.batches

        with scope("prepare"), torch.no_grad(), autocast:
            prepared = parallel.loss.prepare(batches, step)
            counts = StepCounts.pool(batches, prepared, world)
            tally.expect(counts)

        for place, (batch, ready) in enumerate(zip(batches, prepared, strict=True), start=1):
            with parallel.micro_batch(last=reduce and place == len(batches)):
                with scope("forward"), autocast:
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
        step = self._evaluation_step(number)
        findings, examples = Findings(), 0.0
        with scope("evaluate"), torch.no_grad():
            loss.eval()
            for share in self.held_out.loader.shares(self.held_out.plan.epoch(0)):
                examples += self.accumulate(step, share, self.held_out.loader, tally).data["examples"]
            if tally.has_weight:
                findings.numbers = {**tally.means(world).as_numbers(), "examples": round(examples)}
            findings.include(loss.evaluate(step), "")
            loss.train()
        return findings

    def finish(self, export: Export | None) -> Findings:
        """The export comes first, so that an evaluation that fails does not cost the trained model."""
        if export:
            self.parallel.lend_weights(export, "exporting the model")
        findings, step = self.evaluate(self.steps), self._evaluation_step(self.steps)

        @torch.no_grad()
        def conclude(weights: Mapping[str, torch.Tensor]) -> None:
            findings.include(self.parallel.loss.conclude(weights, step, findings.numbers), "")

        self.parallel.lend_weights(conclude, "the last evaluation")
        return findings

    def training_step(self, number: int, share: Share) -> Step:
        return Step(number, self.steps, share.epoch, self.seed, training=True, world=self.parallel.world)

    def _evaluation_step(self, number: int) -> Step:
        return Step(number, self.steps, epoch=0, seed=self.seed, training=False, world=self.parallel.world)

    def _skip(self, step: Step, share: Share, tally: Tally) -> str:
        """Count a non-finite step and say where it came from, or give up after too many."""

        def replay() -> None:
            self.accumulate(step, share, self.training.loader, Tally(), reduce=False)

        source = trace_source(self.parallel, share, tally.own_terms(), replay)
        self.counters.skipped_steps += 1
        self.counters.skipped_in_a_row += 1
        if self.counters.skipped_in_a_row <= self.skip_limit:
            return f"Step {step.number} was skipped on all ranks.\n{source}."
        raise UserError(
            f"{source}, at step {step.number}. Training stopped before the update, as train.skip_limit="
            f"{self.skip_limit} is used up. Lower optim.lr, try train.precision=fp32, or look at those examples."
        )
