from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from harness.models.source import ModelSource


class Sizes(NamedTuple):
    """Counts of parameters."""

    trained: int
    frozen: int = 0  # whole on every rank, and never saved
    averaged: int = 0  # sharded and saved, but with no optimiser state


class Sized:
    def sizes(self, source: ModelSource) -> Sizes:
        raise NotImplementedError
