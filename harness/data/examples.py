"""What a data set hands to the loader."""

from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

FILLER_INDEX = -1


class Example(Protocol):
    @property
    def index(self) -> int:
        """The example's number in its source. It keys the example's randomness and cached values."""


E_co = TypeVar("E_co", bound=Example, covariant=True)


class Dataset(Protocol[E_co]):
    """One split. A position counts within the split, an index within the source."""

    @property
    def indices(self) -> NDArray[np.int64]:
        """The index of the example at each position."""

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The cost of the example at each position; for text, its tokens."""

    def __len__(self) -> int: ...

    def __getitem__(self, position: int) -> E_co: ...

    def filler(self) -> E_co:
        """The cheapest valid example, with `FILLER_INDEX` and no targets, for a rank that has nothing to do."""


@dataclass(frozen=True)
class Splits(Generic[E_co]):
    train: Dataset[E_co]
    eval: Dataset[E_co]  # may be empty
    fingerprint: str  # changes whenever an example or the split would
    summary: dict[str, Any]  # what was read, cut and skipped, as plain JSON values


@dataclass(frozen=True)
class Document:
    """Tokens that may attend to each other."""

    ids: NDArray[np.int64]  # [length]
    targets: NDArray[np.bool_]  # [length]; true where the token is itself a label (not shifted)


@dataclass(frozen=True)
class TextExample:
    index: int
    documents: tuple[Document, ...]  # one, or a preference pair as (chosen, rejected)
