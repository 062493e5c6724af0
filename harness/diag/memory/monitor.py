"""Each rank's memory over the run, the peak by category and scope, and what to do when it runs out."""

import dataclasses
import gc
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.data.batch import Batch
from harness.diag.diagnostic import MAX_RANKS_WITH_CURVES, Diagnostic, DiagnosticContext
from harness.diag.failure_locator import FailureLocator
from harness.diag.memory.growth import Growth, MemoryHistory
from harness.diag.memory.record import CATEGORIES, FORMAT_VERSION, describe_parts
from harness.diag.operators import tensors_in
from harness.diag.scopes.meters import meter_for
from harness.engine.observer import StepRecord
from harness.engine.trainer import Trainer
from harness.errors import format_bytes
from harness.io.files import JsonLines, write_atomic
from harness.trace import Listener, listening

_STEPS_PER_SAMPLE = 5
_EARLY_STEPS, _LATER = 200, 5  # after a launch's early steps, samples and exchanges are so many times as far apart
_WARM_UP_STEPS = 10
_MEASURED = ("prepare", "forward", "backward", "optimizer", "checkpoint", "evaluate", "export")
_HIGHER = 1.01  # a new peak is broken down again only if it is this much higher
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class _RankMemory(NamedTuple):
    used: int
    peak: int
    growing: list[str]  # alerts


class MemoryMonitor(Diagnostic, Listener):
    """On an accelerator the bytes are the allocator's. On a CPU they are the process's, in sampled steps."""

    name = "The memory monitor"

    def __init__(
        self,
        context: DiagnosticContext,
        trainer: Trainer,
        locator: FailureLocator,
        interval: int,
        remedies: Callable[[Batch | None], list[str]],
    ) -> None:
        """`remedies` gives the overrides that would need less memory for a micro-batch."""
        super().__init__(context)
        self._trainer, self._locator, self._interval, self._remedies = trainer, locator, interval, remedies
        self._device = context.world.device
        self._trained = [each for updater in trainer.optimizer.updaters for each in updater.parameters]
        self._histories = {place: MemoryHistory() for place in dict.fromkeys(["host", self._place])}
        self._peak: dict[str, Any] = {"bytes": 0}
        self._by_scope: dict[str, int] = {}  # the most in use as each ended
        self._saved = ""

    @property
    def _place(self) -> str:
        return "host" if self._device.type == "cpu" else "device"

    def start(self) -> None:
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self.resources.callback(os.close, self._statm)
        self._lines = self.resources.enter_context(closing(JsonLines(self.context.folder.memory, FORMAT_VERSION)))
        if self._place == "device":  # of loading the model, or of a sweep's earlier jobs
            torch.accelerator.reset_peak_memory_stats(self._device)
        parameters = [each for each in gc.get_objects() if issubclass(type(each), nn.Parameter)]
        self._frozen = self._bytes(each for each in parameters if not each.requires_grad)
        self._other = max(0, self._read()[0] - sum(self._held().values()))
        self._locator.explain_out_of_memory = self._out_of_memory
        self._listening = self.resources.enter_context(ExitStack())
        self._listening.enter_context(listening(self))

    def exit(self, name: str) -> None:
        if name in _MEASURED:
            self.guarded(self._measure, name)

    def observe(self, record: StepRecord) -> None:
        if self._place == "host":  # a device's peak is cumulative, so its scope is known only if every step is read
            self._listening.close()
            if self._is_sampled(record.step + 1):
                self._listening.enter_context(listening(self))
        if not self._is_sampled(record.step):
            return
        resident, shared = self._host_bytes()
        sample = {"host": resident - shared}  # without mapped files, which grow as the data is first read
        sample |= {"device": self._read()[0]} if self._place == "device" else {}
        self._lines.write({"step": record.step, **{f"{place}_bytes": used for place, used in sample.items()}})
        for place, history in self._histories.items() if record.step >= self.context.done + _WARM_UP_STEPS else ():
            history.add(record.step, sample[place])

    def exchanges_after(self, step: int) -> bool:
        return self._is_due(step, self._interval) or step == self._trainer.steps

    def contribute(self) -> _RankMemory:
        self._save_peak()
        growing = {place: growth for place, history in self._histories.items() if (growth := history.growth())}
        self._histories = {place: history for place, history in self._histories.items() if place not in growing}
        return _RankMemory(
            self._read()[0], self._peak["bytes"], [self._growth_alert(*each) for each in growing.items()]
        )

    def receive(self, record: StepRecord, parts: list[Any]) -> None:
        ranks = {rank: part for rank, part in enumerate(parts) if part}
        record.numbers["memory/peak_bytes"] = max(part.peak for part in ranks.values())
        record.numbers["memory/used_bytes/max"] = max(part.used for part in ranks.values())
        if len(parts) <= MAX_RANKS_WITH_CURVES:
            record.numbers |= {f"memory/used_bytes/rank{rank}": part.used for rank, part in ranks.items()}
        if growing := [alert for part in ranks.values() for alert in part.growing]:
            record.alerts.append(growing[0] + f" {len(growing) - 1} more grow too." * (len(growing) > 1))

    def finish(self, error: BaseException | None) -> None:
        self._save_peak()

    def _is_sampled(self, step: int) -> bool:
        return self._is_due(step, _STEPS_PER_SAMPLE) or step <= self.context.done + 2  # 2 has the optimiser's state

    def _is_due(self, step: int, every: int) -> bool:
        return step % (every if step <= self.context.done + _EARLY_STEPS else _LATER * every) == 0

    def _host_bytes(self) -> tuple[int, int]:
        """Resident, and of those the ones that files back."""
        _, resident, shared, *_ = os.pread(self._statm, 200, 0).split()
        return int(resident) * _PAGE_BYTES, int(shared) * _PAGE_BYTES

    def _read(self) -> tuple[int, int]:
        """The bytes in use, and the most there have been as far as the device tells."""
        if self._place == "host":
            return (resident := self._host_bytes()[0]), resident
        stats = torch.accelerator.memory_stats(self._device)
        return stats.get("allocated_bytes.all.current", 0), stats.get("allocated_bytes.all.peak", 0)

    def _measure(self, name: str) -> None:
        if self._locator.current_step in self.context.traced:  # a tracer holds memory of its own
            return
        used, highest = self._read()
        self._by_scope[name] = max(used, self._by_scope.get(name, 0))
        if highest > _HIGHER * self._peak["bytes"]:
            self._peak = self._breakdown(highest, self._locator.open_scopes)

    def _breakdown(self, total: int, scopes: Sequence[str]) -> dict[str, Any]:
        held = self._held()
        rest = max(0, total - sum(held.values()))
        parts = held | {"activations": max(0, rest - self._other), "other": min(rest, self._other)}
        return {
            "bytes": total,
            "capacity": meter_for(self._device).capacity,
            "step": self._locator.current_step,
            "scope": list(scopes),
            "parts": {name: parts[name] for name in CATEGORIES},
        }

    def _held(self) -> dict[str, int]:
        optimizers = [updater.optimizer for updater in self._trainer.optimizer.updaters if updater.optimizer]
        return {
            "weights": self._bytes(self._trained),
            "frozen": self._frozen,
            "gradients": self._bytes(each.grad for each in self._trained),
            "optimiser": self._bytes([*state.values()] for each in optimizers for state in each.state.values()),
        }

    def _bytes(self, values: Iterable[Any]) -> int:
        storages = (each.untyped_storage() for each in tensors_in(list(values)) if each.device == self._device)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def _save_peak(self) -> None:
        text = json.dumps({"version": FORMAT_VERSION, **self._peak, "by_scope": self._by_scope}) + "\n"
        if self._peak["bytes"] and text != self._saved:
            write_atomic(self.context.folder.memory_peak, text)
            self._saved = text

    def _growth_alert(self, place: str, growth: Growth) -> str:
        capacity = meter_for(self._device if place == "device" else torch.device("cpu")).capacity
        return (
            f"Memory grows steadily on rank {self.context.world.rank}.\n"
            f"Its {place} memory has risen by {format_bytes(growth.bytes_per_step)} a step since step "
            f"{growth.first_step}, to {format_bytes(growth.level)}. At that rate it alone fills "
            f"{format_bytes(capacity)} in {(capacity - growth.level) / growth.bytes_per_step:,.0f} steps.\n"
            "Look for tensors or records that a loss or an observer keeps from step to step."
        )

    def _out_of_memory(self, failure: dict[str, Any]) -> str:
        """The locator calls it as the run ends, while the error's frames still hold their tensors."""
        batch, used = self._trainer.batch, self._read()[0] if self._place == "device" else 0
        fields = dataclasses.fields(batch) if batch else ()
        shapes = {
            each.name: list(value.shape) for each in fields if isinstance(value := getattr(batch, each.name), Tensor)
        }
        overrides = self._remedies(batch)
        self._peak = self._breakdown(max(used, self._peak["bytes"]), failure["scope"])
        self._peak |= {"out_of_memory": True, "micro_batch": shapes, "overrides": overrides}
        self._save_peak()
        lines = [f"It had reached {describe_parts(self._peak)}."]
        if batch:
            tensors = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if name != "index")
            lines.append(f"The micro-batch held {len(batch.index)} of the examples: {tensors}.")
        advice = f"These need less: {'; '.join(overrides)}." if overrides else "Try more ranks, or a smaller model."
        return "\n".join([*lines, f"{advice} `harness estimate` tells whether a setting fits."])
