"""The dataset interface that the loader reads, and text examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from harness.data.mixture import Mixture

FILLER_INDEX = -1


class Example(Protocol):
    @property
    def index(self) -> int:
        """The example's number in its source. It is the key of the example's random streams and cached values."""


E_co = TypeVar("E_co", bound=Example, covariant=True)


class Dataset(Protocol[E_co]):
    """One split. A position is an offset in the split; an index is an offset in the source."""

    @property
    def indices(self) -> NDArray[np.int64]:
        """The index of the example at each position."""

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The cost of the example at each position; for text, its tokens."""

    def __len__(self) -> int: ...

    def __getitem__(self, position: int) -> E_co: ...

    def filler(self) -> E_co:
        """The cheapest valid example, with `FILLER_INDEX` and no targets, for a rank that got no example."""


class ConcatDataset(Generic[E_co]):
    def __init__(self, parts: Sequence[Dataset[E_co]]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])
        self.indices = np.concatenate([part.indices for part in parts])
        self.lengths = np.concatenate([part.lengths for part in parts])

    @staticmethod
    def of(parts: Sequence[Dataset[E_co]]) -> Dataset[E_co]:
        return parts[0] if len(parts) == 1 else ConcatDataset(parts)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> E_co:
        part = int(self._starts[:-1].searchsorted(position, side="right")) - 1
        return self._parts[part][position - int(self._starts[part])]

    def filler(self) -> E_co:
        return self._parts[0].filler()


@dataclass(frozen=True)
class Splits(Generic[E_co]):
    train: Dataset[E_co]
    eval: Dataset[E_co]  # may be empty
    fingerprint: str  # changes whenever an example or the split changes
    summary: dict[str, Any]  # what was read, truncated and skipped, as JSON values
    _: KW_ONLY
    eval_sets: Mapping[str, Dataset[E_co]] = field(default_factory=dict)  # no held-out index occurs twice
    mixture: Mixture | None = None
    # Whether version 0.1 may have read this data wrongly, given a run's summary and, if it read these paths, its start.
    may_have_been_misread: Callable[[dict[str, Any], datetime | None], bool] | None = None

    @property
    def all_held_out(self) -> Dataset[E_co]:
        return ConcatDataset.of([self.eval, *self.eval_sets.values()])

    @property
    def longest(self) -> int:
        """The length of the longest example, held-out ones included."""
        return max(int(part.lengths.max(initial=0)) for part in (self.train, self.all_held_out))


@dataclass(frozen=True)
class Document:
    """Tokens that may attend to each other."""

    ids: NDArray[np.int64]  # [length]
    targets: NDArray[np.bool_]  # [length]; true where the token is itself a label (not shifted)


@dataclass(frozen=True)
class TextExample:
    index: int
    documents: tuple[Document, ...]  # one, or a preference pair as (chosen, rejected)

    @classmethod
    def filler(cls, documents: int) -> "TextExample":
        return cls(FILLER_INDEX, (Document(np.zeros(2, np.int64), np.zeros(2, np.bool_)),) * documents)
