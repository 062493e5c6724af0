"""The dataset interface that the loader reads, and text examples."""

from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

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


@dataclass(frozen=True)
class Splits(Generic[E_co]):
    train: Dataset[E_co]
    eval: Dataset[E_co]  # may be empty
    fingerprint: str  # changes whenever an example or the split changes
    summary: dict[str, Any]  # what was read, truncated and skipped, as JSON values


@dataclass(frozen=True)
class Document:
    """Tokens that may attend to each other."""

    ids: NDArray[np.int64]  # [length]
    targets: NDArray[np.bool_]  # [length]; true where the token is itself a label (not shifted)


@dataclass(frozen=True)
class TextExample:
    index: int
    documents: tuple[Document, ...]  # one, or a preference pair as (chosen, rejected)
