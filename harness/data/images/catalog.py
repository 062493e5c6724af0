"""The images of one source, whatever its format, with their labels and groups."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from harness.data.images.decode import FilePart, ImageDecoder

NONE = -1  # for a label or a group
_BYTES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Categorical:
    """A label or a group for each image, stored like a pandas Categorical."""

    codes: NDArray[np.int64]  # [images]: an index into `names`, or NONE
    names: NDArray[np.str_]  # sorted

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        """An empty string becomes NONE."""
        names = sorted(set(texts) - {""})
        codes = {name: number for number, name in enumerate(names)} | {"": NONE}
        return cls(np.fromiter(map(codes.__getitem__, texts), np.int64, len(texts)), np.array(names, np.str_))

    @classmethod
    def absent(cls, count: int) -> Self:
        return cls(np.full(count, NONE), np.array([], np.str_))

    @classmethod
    def joined(cls, parts: Sequence["Categorical"]) -> Self:
        names = np.unique(np.concatenate([part.names for part in parts]))
        return cls(np.concatenate([part.codes_in(names) for part in parts]), names)

    def codes_in(self, names: NDArray[np.str_]) -> NDArray[np.int64]:
        """The codes relative to `names`, a sorted superset of this object's names."""
        return np.append(np.searchsorted(names, self.names), NONE)[self.codes]


@dataclass(frozen=True, kw_only=True)
class ImageCatalog:
    format: str
    labels: Categorical
    groups: Categorical
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.labels.codes)

    def read(self, index: int, decoder: ImageDecoder, min_side: int) -> Image.Image:
        raise NotImplementedError

    def name(self, index: int) -> str:
        return f"image {index}"

    def content(self) -> NDArray[np.uint8]:
        raise NotImplementedError

    def digest(self) -> str:
        parts: list[NDArray[Any]] = [self.content(), self.labels.codes, self.labels.names, self.groups.codes]
        digests = (hashlib.sha256(np.ascontiguousarray(part).data).digest() for part in parts)
        return hashlib.sha256(b"".join(digests)).hexdigest()


@dataclass(frozen=True, kw_only=True)
class ArrayCatalog(ImageCatalog):
    pixels: NDArray[np.uint8]  # [images, height, width] or [images, height, width, channels]

    def read(self, index: int, decoder: ImageDecoder, min_side: int) -> Image.Image:
        return decoder.from_array(self.pixels[index])

    def content(self) -> NDArray[np.uint8]:
        return self.pixels


@dataclass(frozen=True, kw_only=True)
class EncodedCatalog(ImageCatalog):
    """Its images have to be decoded, and so may turn out to be broken."""

    keys: NDArray[np.uint8]  # NUL-terminated: millions of strings would be slow to load

    def read(self, index: int, decoder: ImageDecoder, min_side: int, notes: set[str] | None = None) -> Image.Image:
        raise NotImplementedError

    def file(self, index: int) -> str:
        """The one that it is read from."""
        raise NotImplementedError

    def content(self) -> NDArray[np.uint8]:
        return self.keys

    def _key(self, index: int) -> str:
        start = self._ends[index - 1] + 1 if index else 0
        return os.fsdecode(self.keys[start : self._ends[index]].tobytes())

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        starts = range(0, len(self.keys), _BYTES_AT_ONCE)
        return np.concatenate([np.flatnonzero(self.keys[at : at + _BYTES_AT_ONCE] == 0) + at for at in starts])


@dataclass(frozen=True, kw_only=True)
class FileCatalog(EncodedCatalog):
    root: Path  # the keys are paths from here

    def read(self, index: int, decoder: ImageDecoder, min_side: int, notes: set[str] | None = None) -> Image.Image:
        return decoder.from_file(self.name(index), min_side, notes)

    def name(self, index: int) -> str:
        return str(self.root / self._key(index))

    def file(self, index: int) -> str:
        return self.name(index)


@dataclass(frozen=True, kw_only=True)
class ShardCatalog(EncodedCatalog):
    shards: list[Path]
    holders: list[Path]  # for each shard: itself, or the copy of its images' bytes
    starts: NDArray[np.int64]  # the index of each shard's first image
    offsets: NDArray[np.int64]
    sizes: NDArray[np.int64]

    def read(self, index: int, decoder: ImageDecoder, min_side: int, notes: set[str] | None = None) -> Image.Image:
        part = FilePart(self.file(index), int(self.offsets[index]), int(self.sizes[index]))
        return decoder.from_file(self.name(index), min_side, notes, part)

    def name(self, index: int) -> str:
        return f"{self.shards[self._shard(index)]}:{self._key(index)}"

    def file(self, index: int) -> str:
        return str(self.holders[self._shard(index)])

    def content(self) -> NDArray[np.uint8]:
        return pack_strings(hashlib.sha256(part.data).hexdigest() for part in (self.keys, self.sizes))

    def _shard(self, index: int) -> int:
        return int(self.starts.searchsorted(index, side="right")) - 1


@dataclass(frozen=True, kw_only=True)
class JoinedCatalog(ImageCatalog):
    """Classes of the same name are one class. Groups stay within their part."""

    parts: list[ImageCatalog]
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, parts: list[ImageCatalog]) -> Self:
        labels = Categorical.joined([part.labels for part in parts])
        codes = [
            np.where(part.groups.codes == NONE, NONE, part.groups.codes * len(parts) + at)
            for at, part in enumerate(parts)
        ]
        groups = Categorical(np.concatenate(codes), np.array([], np.str_))
        formats = "+".join(sorted({part.format for part in parts}))
        return cls(format=formats, labels=labels, groups=groups, parts=parts, starts=np.cumsum([0, *map(len, parts)]))

    def read(self, index: int, decoder: ImageDecoder, min_side: int) -> Image.Image:
        part, inner = self._locate(index)
        return part.read(inner, decoder, min_side)

    def name(self, index: int) -> str:
        part, inner = self._locate(index)
        return part.name(inner)

    def content(self) -> NDArray[np.uint8]:
        return pack_strings(part.digest() for part in self.parts)

    def _locate(self, index: int) -> tuple[ImageCatalog, int]:
        at = int(self.starts.searchsorted(index, side="right")) - 1
        return self.parts[at], index - int(self.starts[at])


def pack_strings(paths: Iterable[str]) -> NDArray[np.uint8]:
    return np.frombuffer(os.fsencode("\0".join([*paths, ""])), np.uint8)


def unpack_strings(paths: NDArray[np.uint8]) -> list[str]:
    return os.fsdecode(paths.tobytes()).split("\0")[:-1]
