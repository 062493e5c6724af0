"""dep-gen: records one real step's operators as `deps.json`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from harness.diag.deps.analysis import FORMAT_VERSION, group_ranks
from harness.diag.deps.graph import GraphBuilder
from harness.diag.diagnostic import DiagnosticContext, StepTracer
from harness.diag.operators import recording_operators
from harness.diag.scope_tracker import ScopeTracker
from harness.engine.observer import Findings, StepRecord
from harness.io.files import write_atomic
from harness.io.run_folder import RankDir


class DepGen(StepTracer):
    name, key = "dep-gen", "diag.dep_gen.step"

    def __init__(
        self, context: DiagnosticContext, step: int, root: nn.Module, publish: Callable[[RankDir], Findings]
    ) -> None:
        """`publish` writes `deps.txt` and `deps.html` from the `deps.json` in a rank's folder."""
        super().__init__(context, [step])
        self._root, self._publish = root, publish
        self._trainable: dict[str, nn.Parameter] | None = None  # while the step is traced
        self._without_gradient: list[str] | None = None
        self._unsaved: dict[str, Any] | None = None

    @contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        graph = GraphBuilder(tracker := ScopeTracker(self, self._root))
        for name, tensor in (*self._root.named_parameters(), *self._root.named_buffers()):
            graph.label(tensor, name)
        self._trainable = {name: each for name, each in self._root.named_parameters() if each.requires_grad}
        with tracker.tracking(), recording_operators(self, graph):
            yield
        self._trainable = None
        self._unsaved = {
            "version": FORMAT_VERSION,
            "rank": self.context.world.rank,
            "world_size": self.context.world.size,
            "step": step,
            "complete": False,
            "parameters_without_gradient": self._without_gradient,
            "collectives": graph.collectives,
            "collectives_by_ranks": None,
            "tasks": graph.tasks,
            "tensors": graph.tensors,
            "edges": graph.edges,
        }

    def enter(self, name: str) -> None:
        super().enter(name)
        if name == "optimizer" and self._trainable is not None and self._without_gradient is None:
            self._without_gradient = [name for name, parameter in self._trainable.items() if parameter.grad is None]

    def exchanges_after(self, step: int) -> bool:
        return step in self.steps

    def contribute(self) -> list[str]:
        assert self._unsaved is not None, "the step has just been traced"
        self._unsaved["complete"] = True
        return [collective["call"] for collective in self._unsaved["collectives"]]

    def receive(self, record: StepRecord, parts: list[Any]) -> None:
        record.include(self._save(collectives_by_ranks=group_ranks(dict(enumerate(parts)))), "")

    def finish(self, error: BaseException | None) -> None:
        if self._unsaved and not self.disabled:
            self._save()

    def why_no_output(self) -> str | None:
        return None if self.context.folder.deps.exists() else self.why_not_traced()

    def _save(self, **fields: Any) -> Findings:
        document, self._unsaved = {**(self._unsaved or {}), **fields}, None
        write_atomic(self.context.folder.deps, json.dumps(document, separators=(",", ":")))
        return self._publish(self.context.folder)
