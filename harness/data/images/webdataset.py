"""Indexes a WebDataset shard: a tar file in which the files of a sample have the same name up to its first dot."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from harness.data.images.config import ImageFields
from harness.data.images.decode import SUFFIXES
from harness.data.images.shard_index import ShardIndex, as_label
from harness.data.images.tar import BrokenTar, members
from harness.errors import UserError, listed

_Sample = dict[str, tuple[int, int]]  # the offset and the size of each field
_MAX_FIELD_BYTES = 1 << 24
_MAX_UNUSED = 20


def index_tar(path: Path, fields: ImageFields) -> ShardIndex:
    index = ShardIndex()
    try:
        with path.open("rb", buffering=0) as file:
            reader = _SampleReader(path, file, fields, index)
            try:
                for key, sample in _samples(path, file, index):
                    reader.add(key, sample)
            except BrokenTar as problem:
                index.damage = f"{path} {problem}"
            reader.check()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the file.") from error
    return index


def _samples(path: Path, file: IO[bytes], index: ShardIndex) -> Iterator[tuple[bytes, _Sample]]:
    """Each run of adjacent files that have one key."""
    current, sample = b"", _Sample()
    for name, offset, size in members(file):
        name = name.removeprefix(b"./")  # noqa: PLW2901
        dot = name.find(b".", base := name.rfind(b"/") + 1)
        if dot <= base or (name.startswith(b"__") and name.partition(b"/")[0].endswith((b"__", b"__MACOSX"))):
            index.passed_over["hidden or metadata file"] += 1
            continue
        if size < 0:
            raise UserError(f"{path}: {os.fsdecode(name)} is a link. Pack it again with tar -h --hard-dereference.")
        if (key := name[:dot]) != current:
            if sample:
                yield current, sample
            current, sample = key, {}
        if (field := os.fsdecode(name[dot + 1 :]).lower()) in sample:
            raise UserError(f"{path} holds {os.fsdecode(name)} twice in a row. Give each sample its own key.")
        sample[field] = offset, size
    if sample:
        yield current, sample


class _SampleReader:
    def __init__(self, path: Path, file: IO[bytes], fields: ImageFields, index: ShardIndex) -> None:
        self._path, self._descriptor, self._fields, self._index = path, file.fileno(), fields, index
        self._image_fields: dict[tuple[str, ...], str | None] = {}  # by a sample's fields
        self._other_images: dict[tuple[str, ...], int] = {}
        self._seen: set[str] = set()
        self._strays: set[bytes] = set()  # the keys of runs without an image

    def add(self, key: bytes, sample: _Sample) -> None:
        if (names := tuple(sample)) not in self._image_fields:
            self._image_fields[names] = self._image_field(key, names)
            self._other_images[names] = sum(f".{name}".endswith(SUFFIXES) for name in names) - 1
            self._seen.update(names)
        if (image := self._image_fields[names]) is None:
            self._strays.add(key)
            return
        label, group = (
            self._value(key, sample, self._fields.label or "cls"),
            self._value(key, sample, self._fields.group),
        )
        if (others := self._other_images[names]) > 0:
            self._index.passed_over["further image of a sample, which data.fields.image could choose"] += others
        self._index.add(key + os.fsencode(f".{image}"), *sample[image], label, group)

    def check(self) -> None:
        """A file that lies apart from its image would otherwise leave that image without its label."""
        index, found = self._index, listed(sorted(self._seen))
        for name in bytes(index.keys).split(b"\0") if self._strays else ():
            if (key := name[: name.find(b".", name.rfind(b"/") + 1)]) in self._strays:
                raise UserError(
                    f"{self._path}: the files of sample {os.fsdecode(key)} are not adjacent. "
                    "Pack it again with tar --sort=name."
                )
        used = {*self._image_fields.values(), self._fields.label or "cls"}
        for role, name in vars(self._fields).items():
            if name and self._seen and (field := _field_of(name)[0]) not in self._seen:
                raise UserError(f"{self._path} has no field {field} for data.fields.{role}. It has {found}.")
            used.add(name and _field_of(name)[0])
        index.unused = set(sorted(self._seen - used)[:_MAX_UNUSED])
        if self._strays:
            index.passed_over["sample without an image"] = len(self._strays)

    def _image_field(self, key: bytes, names: tuple[str, ...]) -> str | None:
        if chosen := self._fields.image:
            return chosen.lower() if chosen.lower() in names else None
        images = [name for name in names if f".{name}" in SUFFIXES] or [
            name for name in names if name.endswith(SUFFIXES)
        ]
        if len(images) > 1:
            raise UserError(
                f"{self._path}: sample {os.fsdecode(key)} has the images {listed(images)}. Name one in "
                "data.fields.image or, if they are different samples, pack them under names with only one dot."
            )
        return images[0] if images else None

    def _value(self, key: bytes, sample: _Sample, name: str | None) -> str:
        field, inner = _field_of(name or "")
        if field not in sample:
            return ""
        (offset, size), where = sample[field], f"{self._path}: {os.fsdecode(key)}.{field}"
        try:
            value = os.pread(self._descriptor, min(size, _MAX_FIELD_BYTES), offset).decode("utf-8-sig")
            return as_label(json.loads(value).get(inner) if inner else value, where)
        except (ValueError, AttributeError, RecursionError) as error:
            raise UserError(f"{where} is not {'a JSON object' if inner else 'text'} in UTF-8. Fix it.") from error


def _field_of(name: str) -> tuple[str, str]:
    """`json.KEY` is that key of the field `json`."""
    return ("json", name.removeprefix("json.")) if name.startswith("json.") else (name.lower(), "")
