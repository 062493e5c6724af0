"""Three collators for text. Every text loss gives the same result with each."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from harness.data.batch import Collator, Span, TextBatch
from harness.data.examples import Document, TextExample
from harness.data.prefixes import shared_prefixes
from harness.errors import UserError


class SingleCollator(Collator[TextExample]):
    """One example per forward pass."""

    def __call__(self, offered: Sequence[TextExample]) -> TextBatch:
        return _padded_batch(offered[:1])


@dataclass(frozen=True)
class PaddedCollator(Collator[TextExample]):
    """One document per row, for as many examples as fit `max_tokens` with their padding."""

    max_tokens: int

    def __call__(self, offered: Sequence[TextExample]) -> TextBatch:
        rows = itertools.accumulate(len(example.documents) for example in offered)
        widths = itertools.accumulate((max(_lengths(example)) for example in offered), max)
        sizes = (count * width for count, width in zip(rows, widths, strict=True))
        return _padded_batch(offered[: _how_many_fit(sizes, self.max_tokens)])


@dataclass(frozen=True)
class PackedCollator(Collator[TextExample]):
    """One row of at most `max_tokens`. Unless its length is fixed, it has no padding and shares common prefixes."""

    max_tokens: int
    fixed_length: bool
    packs = True

    def __call__(self, offered: Sequence[TextExample]) -> TextBatch:
        sizes = itertools.accumulate(sum(_lengths(example)) for example in offered)
        taken = offered[: _how_many_fit(sizes, self.max_tokens)]
        *starts, tokens = itertools.accumulate((len(document.ids) for document in _documents(taken)), initial=0)
        self.check_longest(tokens)
        if self.fixed_length:
            return _build_batch(taken, starts, (1, self.max_tokens), packed=True)
        batch = _build_batch(taken, starts, (1, tokens), packed=True)
        return replace(batch, shared=shared_prefixes([batch.input_ids[0, span.where].numpy() for span in batch.spans]))

    def check_longest(self, length: int) -> None:
        if self.fixed_length and length > self.max_tokens:
            raise UserError(
                f"An example of {length} tokens does not fit the fixed row of collator.max_tokens={self.max_tokens}. "
                f"Set collator.max_tokens={length} or more, or lower data.max_length."
            )


def _lengths(example: TextExample) -> list[int]:
    return [len(document.ids) for document in example.documents]


def _documents(examples: Sequence[TextExample]) -> list[Document]:
    return [document for example in examples for document in example.documents]


def _how_many_fit(running_sizes: Iterable[int], limit: int) -> int:
    """At least one: an example over the limit gets its own batch."""
    return max(1, sum(1 for _ in itertools.takewhile(lambda size: size <= limit, running_sizes)))


def _padded_batch(examples: Sequence[TextExample]) -> TextBatch:
    documents = _documents(examples)
    width = max(len(document.ids) for document in documents)
    return _build_batch(examples, range(0, len(documents) * width, width), (len(documents), width), packed=False)


def _build_batch(
    examples: Sequence[TextExample], starts: Iterable[int], shape: tuple[int, int], *, packed: bool
) -> TextBatch:
    # Padding is identified by position, not by id, so id 0 works for every tokeniser.
    ids, mask = np.zeros(shape, np.int64), np.zeros(shape, np.bool_)
    positions = np.zeros(shape, np.int64) if packed else np.tile(np.arange(shape[1]), (shape[0], 1))
    spans = []
    for start, document in zip(starts, _documents(examples), strict=True):
        spans.append(span := Span(start, len(document.ids)))
        ids.reshape(-1)[span.where] = document.ids
        mask.reshape(-1)[span.where] = document.targets
        positions.reshape(-1)[span.where] = np.arange(span.length)
    return TextBatch(
        index=torch.tensor([example.index for example in examples]),
        input_ids=torch.from_numpy(ids),
        loss_mask=torch.from_numpy(mask),
        position_ids=torch.from_numpy(positions),
        spans=tuple(spans),
        packed=packed,
    )
