"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from harness.data.loader import Loader, Share
from harness.data.plan import Plan
from harness.engine.device import move
from harness.engine.findings import Findings
from harness.engine.loss import Step
from harness.engine.observer import Observer, StepRecord
from harness.engine.optim import Optimizer, learning_rate
from harness.engine.parallel import Parallel
from harness.engine.tally import Means, StepCounts, Tally, step_loss
from harness.errors import UserError
from harness.trace import scope

Export = Callable[[Mapping[str, torch.Tensor]], None]  # takes the gathered weights, on rank 0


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
    empty_steps: int = 0

    def fit(self, observers: Sequence[Observer], export: Export | None = None) -> None:
        with closing(self.training.loader.shares(self.training.plan.steps(self.steps))) as shares:
            for number in range(self.steps + 1):
                record = self.train_step(number, shares) if number else StepRecord()
                if number == self.steps:
                    record.include(self.finish(export), "eval/")
                elif number == 0 or (self.eval_every and number % self.eval_every == 0):
                    record.include(self.evaluate(number), "eval/")
                for observer in observers:
                    observer.on_step(record)

    def train_step(self, number: int, shares: Iterator[Share]) -> StepRecord:
        loss, world, tally = self.parallel.loss, self.parallel.world, Tally()
        started = time.perf_counter()
        with scope("step"):
            with scope("data"):
                share = next(shares)
            step = Step(number, self.steps, share.epoch, self.seed, training=True, world=world)
            counts = self.accumulate(step, share, self.training.loader, tally)
            with scope("optimizer"):
                norm = self.optimizer.clip()
                # The step's one wait for the device. All ranks read the same sums, so all decide alike.
                means, grad_norm = tally.means(world), norm.item()
                _require_finite(means, grad_norm, number, share)
                if counts.is_empty:
                    self.empty_steps += 1
                else:
                    self.optimizer.step(step)
                    self.parallel.release_gathered()
                    with torch.no_grad():
                        loss.after_update(step)
                self.optimizer.zero_grad()

        numbers = {f"train/{name}": value for name, value in means.as_numbers().items()}
        numbers |= {f"data/{name}": round(value) for name, value in counts.data.items()}
        numbers |= {
            "train/grad_norm": grad_norm,
            "train/lr": learning_rate(self.optimizer.config, number, self.steps),
            "train/empty_steps": self.empty_steps,
            "data/epoch": share.epoch,
            "data/rank_imbalance": max(counts.work) * world.size / (sum(counts.work) or 1.0),
            "time/step": time.perf_counter() - started,
        }
        work = counts.work[world.rank]
        return StepRecord(numbers, step=number, epoch=share.epoch, indices=share.indices, work=work)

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
        world, weights = self.parallel.world, self.parallel.gathered_weights()
        if world.is_main and export:
            export(weights)
        world.meet("exporting the model")
        findings = self.evaluate(self.steps)
        if world.is_main:
            with torch.no_grad():
                step = self._evaluation_step(self.steps)
                findings.include(self.parallel.loss.conclude(weights, step, findings.numbers), "")
        world.meet("the last evaluation")
        return findings

    def accumulate(self, step: Step, share: Share, loader: Loader, tally: Tally) -> StepCounts:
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
            with parallel.micro_batch(last=place == len(batches)):
                with scope("forward"), autocast:
                    output = parallel.forward(move(ready.inputs, world.device))
                    tally.add(output, real=not batch.is_filler)
                if step.training:
                    with scope("backward"):
                        parallel.backward(step_loss(output.terms, counts, real=not batch.is_filler))
        return counts

    def _evaluation_step(self, number: int) -> Step:
        return Step(number, self.steps, epoch=0, seed=self.seed, training=False, world=self.parallel.world)


def _require_finite(means: Means, grad_norm: float, number: int, share: Share) -> None:
    suspects = {
        **{f"loss term '{term}'": mean for term, mean in means.terms.items()},
        "gradient norm": grad_norm,
    }
    for name, value in suspects.items():
        if not math.isfinite(value):
            raise UserError(
                f"The {name} is {value} at step {number}, so training stopped before the update. Lower optim.lr, "
                f"try train.precision=fp32, or look at the step's examples: {share.indices[:32]}."
            )
