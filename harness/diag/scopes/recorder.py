"""scope-stats: time and memory by scope and module in the sampled steps, as `scope_stats.jsonl`."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from harness.diag.diagnostic import Post, StepTracer
from harness.diag.operators import tapping
from harness.diag.postmortem import Postmortem
from harness.diag.scopes.analysis import BREADCRUMB, FORMAT_VERSION, RECORDS
from harness.diag.scopes.meters import meter_for
from harness.diag.scopes.sampler import Sampler
from harness.diag.whereabouts import Whereabouts
from harness.engine.findings import Findings
from harness.engine.observer import StepRecord
from harness.files import write_whole


class ScopeStats(StepTracer):
    name, key = "scope-stats", "diag.scope_stats.steps"

    def __init__(
        self, post: Post, steps: list[int], root: nn.Module, postmortem: Postmortem, publish: Callable[[Path], Findings]
    ) -> None:
        """`publish` makes the page from the files in a rank's folder."""
        super().__init__(post, steps)
        self._root, self._postmortem, self._publish = root, postmortem, publish
        self._path = post.folder / RECORDS
        self._scopes: list[str] = []
        self._crumb_bytes = 0

    def start(self) -> None:
        self.post.folder.mkdir(parents=True, exist_ok=True)
        self._write_header()
        self._crumb = self.resources.enter_context((self.post.folder / BREADCRUMB).open("wb"))
        super().start()

    def enter(self, name: str) -> None:
        super().enter(name)
        self._scopes.append(name)
        self.attempt(self._leave_crumb)

    def exit(self, name: str) -> None:
        self._scopes.pop()
        self.attempt(self._leave_crumb)
        super().exit(name)

    @contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        meter = meter_for(self.post.world.device)
        with self._path.open("a", encoding="utf-8", buffering=1) as file, meter.measuring():
            whereabouts = Whereabouts(self, self._root)
            sampler = Sampler(step, meter, whereabouts, self._postmortem, file)
            whereabouts.moved = sampler.move
            sampler.move(whereabouts.now())
            with whereabouts.following(), tapping(self, sampler):
                yield
            sampler.move(())

    def observe(self, record: StepRecord) -> None:
        if record.step in self.steps:
            findings = self._publish(self.post.folder)
            if record.step != max(self.steps):
                findings.notes.clear()
            record.include(findings, "")

    def finish(self, error: BaseException | None) -> None:
        (self.post.folder / BREADCRUMB).unlink(missing_ok=True)
        self._write_header(fatal=error is not None)
        self._publish(self.post.folder)

    def why_nothing(self) -> str | None:
        return None if self._path.read_bytes().count(b"\n") > 1 else self.missed()

    def _write_header(self, *, fatal: bool = False) -> None:
        """The records of earlier launches stay, less a line that a kill cut short."""
        lines = self._path.read_text(encoding="utf-8").splitlines(keepends=True) if self._path.exists() else []
        records = [line for line in lines[1:] if line.endswith("\n")]
        meter, world = meter_for(self.post.world.device), self.post.world
        header = {"version": FORMAT_VERSION, "rank": world.rank, "device": str(world.device), "source": meter.source}
        header |= {"capacity": meter.capacity, "fatal": fatal, "death": self._postmortem.death if fatal else None}
        write_whole(self._path, "".join([json.dumps(header), "\n", *records]))

    def _leave_crumb(self) -> None:
        """The kernel kills a process that exhausts the host's memory, and no handler runs. This note outlives it."""
        crumb = json.dumps({"version": FORMAT_VERSION, "step": self._postmortem.begun, "scope": self._scopes}).encode()
        self._crumb_bytes = os.pwrite(self._crumb.fileno(), crumb.ljust(self._crumb_bytes), 0)
