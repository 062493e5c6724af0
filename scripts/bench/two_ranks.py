"""What the diagnostics' benchmarks share: two real ranks, and many trials of the real training step in one launch."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from transformers import AutoModelForCausalLM

from harness.diag import autoload
from harness.distributed.rendezvous import join_world
from harness.distributed.world import World
from harness.engine.observer import Observer, StepRecord
from harness.io.run_folder import RunFolder
from harness.models.tiny import tiny_config, tiny_tokenizer
from harness.run import provenance
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from harness.run.diagnostics import build_diagnostics
from harness.run.spec import load_config

# Conversations of uneven length, on a model small enough for thousands of steps.
WORKLOAD = ["loss=sft", "model=tiny", "train.steps=1000000", "optim.lr=1e-5"]


def one_layer_model(world: World) -> str:
    """The tiny model cut to a quarter, as an override, so that a verdict on a hundred windows takes a minute."""
    folder = Path.home() / ".cache/lockstep/bench/one-layer"
    if world.is_main and not (folder / "model.safetensors").exists():
        config = tiny_config()
        config.num_hidden_layers, config.layer_types = 1, config.layer_types[:1]
        tiny_tokenizer().save_pretrained(folder)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    world.barrier("saving the model")
    return f"model.name='{folder}'"


@contextmanager
def two_ranks(device: str) -> Iterator[World]:
    """Starts the calling script again under torchrun, unless it is there already."""
    if "RANK" not in os.environ:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        os.execve(sys.executable, [sys.executable, *launcher, *sys.argv], {**os.environ, "OMP_NUM_THREADS": "1"})
    with join_world(device, load_config(WORKLOAD).train.timeout) as world:
        yield world


class TrainingBench:
    def __init__(self, world: World, overrides: Sequence[str]) -> None:
        self.world, self._overrides = world, [*WORKLOAD, f"train.device={world.device.type}", *overrides]
        config = self.config()
        self.trainer = build_trainer(config, prepare_data(config, world))
        self._machines = world.gather(provenance.hardware(world.device))

    def config(self, *overrides: str) -> Config:
        return load_config([*self._overrides, *overrides])

    @contextmanager
    def watching(self, folder: Path, *overrides: str) -> Iterator[list[Observer]]:
        """The diagnostics and the drill, as a run would have them."""
        config, line = (
            self.config(*overrides),
            autoload.as_line(autoload.record(autoload.request(None), self.world.rank)),
        )
        diag, stamp = RunFolder(folder).diag, " ".join(self._overrides)
        with ExitStack() as stack:
            observers = build_diagnostics(config, self.trainer, diag, self._machines, stamp, line)
            yield [stack.enter_context(observer) for observer in observers]

    def train(self, steps: int, observers: Sequence[Observer] = ()) -> list[StepRecord]:
        trainer, records = self.trainer, []
        first, last = trainer.done + 1, trainer.done + steps
        with closing(trainer.training.loader.iterate(trainer.training.plan.steps(last, after=trainer.done))) as shares:
            for number in range(first, last + 1):
                records.append(trainer.train_step(number, shares))
                for observer in observers:
                    observer.on_step(records[-1])
        return records
