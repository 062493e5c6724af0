"""The interface between the loader, a collator and a loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from harness.data.examples import FILLER_INDEX, Example
from harness.data.prefixes import SharedPrefixes, repeat_rows
from harness.data.randomness import StepDraws

E_contra = TypeVar("E_contra", bound=Example, contravariant=True)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One micro-batch, on the host."""

    index: Tensor  # [examples]: the `index` of each example that the collator took

    @property
    def is_filler(self) -> bool:
        return int(self.index[0]) == FILLER_INDEX

    def counts(self) -> dict[str, int]:
        """Logged as `data/<name>`, summed over micro-batches and ranks. Every batch must give the same names."""
        return {}


class Collator(Generic[E_contra]):
    packs = False  # whether documents share a row, so that the model must not attend across them

    def __call__(self, offered: Sequence[E_contra]) -> Batch:
        """Batch at least one of `offered`, which is sorted longest first. The loader offers the rest again."""
        raise NotImplementedError

    def for_step(self, draws: StepDraws) -> "Collator[E_contra]":
        """The collator to use for one step. One that augments must take its randomness from `draws`."""
        return self

    def check_longest(self, length: int) -> None:
        """Raise `UserError`, before any model loads, if an example of this length cannot be batched."""


class Span(NamedTuple):
    """A document's range in the flattened batch."""

    start: int
    length: int

    @property
    def where(self) -> slice:
        return slice(self.start, self.start + self.length)


@dataclass(frozen=True, kw_only=True)
class TextBatch(Batch):
    """Rows are right-padded, so a causal model needs no padding mask."""

    input_ids: Tensor  # [rows, width]
    loss_mask: Tensor  # [rows, width]; true where the token is itself a label
    position_ids: Tensor  # [rows, width]; restarts at 0 in each document
    spans: tuple[Span, ...]  # the documents of the first example, then of the second, ...
    packed: bool  # one row that holds all the documents
    shared: SharedPrefixes | None = None  # within a packed row

    @property
    def repeats(self) -> int:
        """The number of tokens that the model skips because they are in a shared prefix."""
        return len(self.shared.origin) - len(self.shared.distinct) if self.shared else 0

    def expand_shared(self, states: Tensor) -> Tensor:
        """Expand the model's states, which hold each shared prefix once, to [rows x width, ...]."""
        return repeat_rows(states, self.shared.origin) if self.shared else states

    at_every_place = expand_shared  # the name of version 0.1

    @property
    def segments(self) -> list[int]:
        """The length of each attention segment, padding included. They add up to rows x width."""
        rows, width = self.input_ids.shape
        if not self.packed:
            return [width] * rows
        lengths = [span.length for span in self.spans]
        padding = width - sum(lengths)
        return [*lengths, padding] if padding else lengths

    @property
    def predicted(self) -> Tensor:
        """[rows, width]: the targets that have a token before them in their own document."""
        return self.loss_mask & (self.position_ids > 0)

    def uses(self) -> Tensor:
        """For each token that the model runs, how many tokens of real documents it stands for. On the host."""
        real = torch.zeros(self.input_ids.numel())
        for span in () if self.is_filler else self.spans:
            real[span.where] = 1
        return torch.zeros(len(self.shared.distinct)).index_add_(0, self.shared.origin, real) if self.shared else real

    def counts(self) -> dict[str, int]:
        tokens = sum(span.length for span in self.spans)
        return {
            "sequences": len(self.spans),
            "tokens": tokens,
            "targets": int(self.predicted.sum()),
            "padding": self.input_ids.numel() - tokens,
        }
