"""What a user might write: a small loss with planted faults, a collator, a data source and observers."""

import json
import os
import signal
import time
from pathlib import Path
from typing import Literal

import torch
from hydra.core.hydra_config import HydraConfig
from torch import nn

from harness.api import Collator, Loss, Observer, Output, Panel, Prepared, Quality, Ratio, progress
from harness.data.collators import SingleCollator


class Bigram(Loss):
    def __init__(
        self, fault: Literal["none", "raises", "leaves", "local_mean", "rows_times_ranks", "own_stream"], width: int = 4
    ):
        super().__init__()
        self.fault, self.table, self.head = fault, nn.Embedding(260, width), nn.Linear(width, 1)

    def prepare(self, batches, step):
        tokens = [batch.input_ids[batch.predicted] for batch in batches]
        own = torch.cat(tokens).double()
        if not len(own) and self.fault == "raises":
            raise ValueError("an empty batch")
        if len(own) or self.fault != "leaves":
            total, rows = step.world.sum(torch.stack([own.sum(), torch.tensor(len(own))])).tolist()
        else:
            total, rows = 0.0, 1
            torch.distributed.barrier()
        if self.fault == "rows_times_ranks":
            rows = max(len(own), 1) * step.world.size
        counts = [1 if self.fault == "local_mean" else len(each) for each in tokens]
        return [Prepared((each, total / rows), {"error": count}) for each, count in zip(tokens, counts, strict=True)]

    def forward(self, inputs):
        tokens, centre = inputs
        noise = torch.rand(len(tokens)) if self.fault == "own_stream" else 0
        errors = (self.head(self.table(tokens))[:, 0] - (tokens - centre) / 50 + noise).square()
        return Output({"error": errors.mean() if self.fault == "local_mean" else errors.sum()}, {})


class Scored(Bigram):
    """Its quality is the negative of its loss, so higher is better."""

    quality = Quality("eval/score", higher_is_better=True)
    panels = (Panel("Training score", "train/score"),)

    def forward(self, inputs):
        terms, count = super().forward(inputs).terms, len(inputs[0])
        return Output(terms, {"score": Ratio(-terms["error"].detach(), count), "tokens": Ratio(torch.tensor(count), 1)})


class Shortest(Collator):
    def __init__(self, place: int):
        self.place = place

    def __call__(self, offered):
        return SingleCollator()([offered[self.place]])


def sums(count: int):
    for number in range(count):
        yield {"prompt": f"{number} + {number}?", "completion": f"It is {2 * number}{'!' * (number % 7)}"}


class Signaller(Observer):
    def __init__(self, world, rank: int, step: int, name: str = "SIGUSR1"):
        self.step, self.name = step if world.rank == rank else None, name

    def on_step(self, record):
        record.numbers["own/twice"] = 2 * record.step
        if record.step == self.step:
            os.kill(os.getpid(), signal.Signals[self.name])


class Gate(Observer):
    """Rank 0 creates the file `reached` after a step, and waits there until the test creates `go`."""

    def __init__(self, world, step: int):
        self.step = step if world.is_main else None

    def on_step(self, record):
        if record.step == self.step:
            Path("reached").touch()
            while not Path("go").exists():
                progress("waiting", 1, 1)
                time.sleep(0.02)


class Client(Observer):
    """Takes credentials, and gives one away in an alert, a table and an error."""

    def __init__(self, api_key: str, url: str = "", fails: bool = False):
        self.api_key, self.url, self.fails = api_key, url, fails

    def on_step(self, record):
        record.numbers["own/key_length"] = len(self.api_key)
        record.alerts.append(f"{self.url} refused {self.api_key}")
        record.tables["own/calls"] = [{"sent": self.api_key}]
        if self.fails and record.step == 2:
            raise ConnectionError(f"{self.url} refused {self.api_key}")


class Pace(Observer):
    """Charges each rank's computing by its tokens, as a real model would. Until a step, `rank` is `times` as slow."""

    def __init__(self, world, rank: int = 0, times: float = 1, until: int = 10**9):
        self.times, self.until = times if world.rank == rank else 1, until

    def __enter__(self):
        self.hook = nn.modules.module.register_module_forward_hook(self.charge)
        return self

    def charge(self, module, inputs, _):
        if isinstance(module, nn.Embedding):
            time.sleep(self.times * 2e-4 * len(inputs[0]))

    def on_step(self, record):
        self.times = self.times if record.step < self.until else 1

    def __exit__(self, *_):
        self.hook.remove()


class Leak(Observer):
    def __init__(self, world, megabytes: int):
        self.size, self.kept = megabytes * 10**6 * world.rank, []

    def on_step(self, record):
        self.kept.append(torch.ones(self.size, dtype=torch.uint8))


class Trouble(Observer):
    """After step 2, the job's last rank stops as `kind` says."""

    def __init__(self, world, kind: Literal["none", "exit", "segfault", "suspend"]):
        self.kind = kind if world.rank == world.size - 1 else "none"

    def on_step(self, record):
        if record.step == 2 and self.kind == "exit":
            os._exit(7)
        if record.step == 2 and self.kind != "none":
            os.kill(os.getpid(), signal.SIGSEGV if self.kind == "segfault" else signal.SIGSTOP)


class Witness(Observer):
    """Writes what the job sees into the working directory."""

    def __init__(self, world, text: str = ""):
        seen = {"text": text, "variable": os.environ.get("MINE"), "job": HydraConfig.get().job.num}
        Path(f"witness-{seen['job']}-{world.rank}.json").write_text(json.dumps(seen))


class Greedy(Observer):
    """After a step, the next forward pass asks for more memory than there is."""

    def __init__(self, step: int):
        self.step = step

    def on_step(self, record):
        if record.step == self.step:
            nn.modules.module.register_module_forward_pre_hook(lambda *_: torch.empty(2**50))
