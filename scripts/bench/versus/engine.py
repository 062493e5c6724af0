"""Whole launches of `harness/train.py`: against a bare torch loop, and on two ranks against one."""

import dataclasses
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from multiprocessing.connection import Connection
from pathlib import Path
from typing import ClassVar

import torch
from devices import synchronize

from harness.api import Observer, StepRecord
from harness.cli import train
from harness.config.compose import as_override
from harness.distributed.tensors import move
from harness.distributed.world import World
from harness.engine.loss import Step
from harness.engine.trainer import Trainer
from harness.run.build import build_trainer, prepare_data
from harness.run.spec import load_config
from harness.verify.local_ranks import LocalRanks
from versus.contest import Contest, Side
from versus.drafts import NO_DEMO
from versus.stopwatch import Stopwatch

CONSTANT_RATE = ["optim.schedule=constant", "optim.warmup=0", "optim.weight_decay=0"]
ONLY_TRAINING = ["data.eval_fraction=0"]
SHORT_STEPS = ["loss=sft", "model=tiny", "loader.batch_size=14", *CONSTANT_RATE, *ONLY_TRAINING]
STEPS_A_LAP = 2


def overhead() -> Contest:
    sides = [
        Side("the whole harness", partial(_launch, 1, SHORT_STEPS, STEPS_A_LAP)),
        Side("a bare torch loop", _bare_loop, speed_target=0.985),
    ]
    title = f"{STEPS_A_LAP} steps of SFT on the tiny model, with the default diagnostics and offline W&B"
    return Contest(title, sides, rounds=500, tolerance=1e-2)  # 1,000 free steps amplify rounding


def overhead_parts() -> Contest:
    """Each side drops one more part, so the difference between two neighbours is that part's cost."""
    parts = {
        "the whole harness": [],
        "without W&B": ["wandb.mode=disabled"],
        "and without the live page": ["diag.live_page.enabled=false"],
        "and without diagnostics": ["diag=minimal"],
        "and without checkpoints": ["checkpoint.every=0"],
        "and without the loader's thread": ["loader.prefetch=0"],
    }
    jobs = accumulate(parts.values(), initial=SHORT_STEPS)
    sides = [Side(name, partial(_launch, 1, job, STEPS_A_LAP)) for name, job in zip(parts, [*jobs][1:], strict=True)]
    sides += [Side("the trainer's step alone", _steps_alone), Side("a bare torch loop", _bare_loop)]
    return dataclasses.replace(overhead(), sides=sides)


def two_ranks(data: Path | None) -> Contest:
    job = ["loader.batch_size=8", "loss.decode_prompts=0", *ONLY_TRAINING, *(data_override(data) or [NO_DEMO])]
    sides = [
        Side("two ranks of one thread", partial(_launch, 2, job, 1)),
        Side("one rank of one thread", partial(_launch, 1, job, 1), speed_target=1.8),
        Side("two halves, nothing exchanged", partial(_halves_apart, job), has_results=False),
    ]
    title = f"A step of the default run with eight examples of {data_name(data)}"
    return Contest(title, sides, rounds=24, tolerance=1e-3, cores=2)


def trainer_for(overrides: Sequence[str], device: torch.device) -> Trainer:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    config = load_config([*_in_fp32_on(device), *overrides])
    return build_trainer(config, prepare_data(config, World(device=device)))


def _in_fp32_on(device: torch.device) -> list[str]:
    return [f"train.device={device.type}", "train.precision=fp32"]


def data_override(path: Path | None) -> list[str]:
    return [as_override("data.path", str(path.resolve()))] if path else []


def data_name(path: Path | None) -> str:
    return path.name if path else "the built-in data"


class Laps(Observer):
    """Holds rank 0 between laps; its peers wait for it in their next collective."""

    watch: ClassVar[Stopwatch]

    def __init__(self, steps: int, world: World) -> None:
        self._steps, self._is_racing = steps, world.is_main

    def on_step(self, record: StepRecord) -> None:
        if self._is_racing and record.step % self._steps == 0:
            if record.step:
                self.watch.stop(loss=record.numbers["train/loss"])
            self._is_racing = self.watch.start()


def _launch(ranks: int, job: list[str], steps_a_lap: int, watch: Stopwatch, folder: Path) -> None:
    overrides = [
        *job,
        *_in_fp32_on(watch.device),
        f"train.steps={watch.laps * steps_a_lap + 1}",  # the last step also exports
        f"+observers.laps._target_={__name__}.Laps",
        f"+observers.laps.steps={steps_a_lap}",
        as_override("hydra.run.dir", str(folder / f"run{os.getpid()}")),
    ]
    with LocalRanks(ranks, _be_a_rank, overrides, watch, output=(Path("/dev/stdout"), Path("/dev/stderr"))) as running:
        while not running.wait(1):
            pass


def _be_a_rank(overrides: list[str], watch: Stopwatch) -> None:
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    Laps.watch, sys.argv = watch, ["harness/train.py", *overrides]
    train.main()


def _halves_apart(job: list[str], watch: Stopwatch, _: Path) -> None:
    """The most that two cores or devices allow: each rank's share of a step, in a process that is alone."""
    helper, theirs = multiprocessing.Pipe()
    second = watch.device if watch.device.type == "cpu" else torch.device(watch.device.type, 1)
    multiprocessing.get_context("spawn").Process(target=_other_half, args=(job, watch.laps, second, theirs)).start()
    theirs.close()
    steps = _half_steps(job, watch.laps, watch.device, rank=0)
    while watch.start():
        helper.send(None)
        next(steps)
        helper.recv()
        watch.stop()


def _other_half(job: list[str], laps: int, device: torch.device, leader: Connection) -> None:
    steps = _half_steps(job, laps, device, rank=1)
    for _ in range(laps):
        leader.recv()
        leader.send(next(steps))


def _half_steps(job: list[str], laps: int, device: torch.device, rank: int) -> Iterator[None]:
    trainer = trainer_for(job, device)
    loader = dataclasses.replace(trainer.training.loader, dp_rank=rank, dp_size=2)
    shares = loader.iterate(trainer.training.plan.steps(laps))
    for number in range(1, laps + 1):
        trainer.train_step(number, shares)
        synchronize(device)
        yield


def _steps_alone(watch: Stopwatch, _: Path) -> None:
    """No observer, and so no file or console."""
    trainer = trainer_for([*SHORT_STEPS, "loader.prefetch=0"], watch.device)
    shares = trainer.training.loader.iterate(trainer.training.plan.steps(watch.laps * STEPS_A_LAP))
    while watch.start():
        records = [trainer.train_step(trainer.done + 1, shares) for _ in range(STEPS_A_LAP)]
        watch.stop(loss=records[-1].numbers["train/loss"])


def _bare_loop(watch: Stopwatch, _: Path) -> None:
    """The same loss on the same batches, with nothing around it."""
    trainer = trainer_for(SHORT_STEPS, watch.device)
    loss, config, loader = trainer.loss, trainer.optimizer.config, trainer.training.loader
    weights, planned = loss.trainable(), trainer.training.plan.steps(watch.laps * STEPS_A_LAP)
    fused = trainer.optimizer.updaters[0].optimizer.defaults["fused"]
    adamw = torch.optim.AdamW(weights, config.lr, **config.betas_and_eps(), weight_decay=0, fused=fused)
    step = Step(1, 1, 0, 0, training=True, world=trainer.world)
    while watch.start():
        for _lap_step in range(STEPS_A_LAP):
            examples = [loader.dataset[position] for position in next(planned).positions]
            prepared = loss.prepare(loader.collate(examples), step)
            targets, value = sum(each.denominators["tokens"] for each in prepared), 0.0
            for each in prepared:
                part = loss(move(each.inputs, watch.device)).terms["tokens"] / targets
                part.backward()
                value += part.detach()
            torch.nn.utils.clip_grad_norm_(weights, config.clip)
            adamw.step()
            adamw.zero_grad()
        watch.stop(loss=value)
