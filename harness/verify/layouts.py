"""The awkward ways in which `harness verify` cuts a step."""

from dataclasses import dataclass

RANKS = 3


@dataclass(frozen=True)
class Layout:
    name: str
    shares: tuple[float, ...]  # of the step's cost, per rank; they move on by one rank each step
    accumulates: bool = False  # one example per micro-batch
    parallel: str = "ddp"

    def shares_at(self, step: int) -> tuple[float, ...]:
        turn = (step - 1) % len(self.shares)
        return self.shares[turn:] + self.shares[:turn]


REFERENCE = Layout("one process", (1,))
ALONE = Layout("one process, accumulating", (1,), accumulates=True)
SPREAD = (
    Layout("three uneven ranks", (4, 1.5, 1.5)),
    Layout("three ranks, one empty", (2, 1, 0)),
    Layout("three ranks, one empty, accumulating, FSDP", (2, 1, 0), accumulates=True, parallel="fsdp"),
)
