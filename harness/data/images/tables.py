"""Indexes a Parquet or Arrow file that has a column of images, as the model hub stores them.

An uncompressed Arrow file is read in place. Otherwise the images' bytes are copied out once, since a single row could
be read only by unpacking its whole row group.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from harness.data.images.config import ImageFields
from harness.data.images.manifest import COLUMNS, column_key
from harness.data.images.shard_index import ShardIndex, as_label
from harness.data.text.read_tables import NEEDS_EXTRA
from harness.errors import UserError, listed
from harness.io.files import replacing

_ROWS_AT_ONCE = 64
_END_OF_STREAM = b"\xff" * 4 + bytes(4)


class _NotInPlace(Exception):
    """The images' bytes are not in the file as they are."""


def index_table(path: Path, fields: ImageFields, copy: Path) -> ShardIndex:
    def append(file: IO[bytes], content: Any) -> int:
        file.write(content)
        return file.tell() - content.size

    table = _Table(path, fields)
    try:
        return table.index(table.offset_of)
    except _NotInPlace:
        with replacing(copy) as file:
            index = table.index(partial(append, file))
        index.is_unpacked = True
        return index


class _Table:
    def __init__(self, path: Path, fields: ImageFields) -> None:
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise UserError(f"Reading {path} {NEEDS_EXTRA}") from error
        self._path, self._arrow, self._is_parquet = path, pyarrow, path.suffix.lower() == ".parquet"
        with self._reading():
            self._mapped = pyarrow.memory_map(str(path)).read_buffer()
            self._schema = self._reader().schema_arrow if self._is_parquet else self._reader().schema
        self._columns = {role: self._column(role, chosen) for role, chosen in vars(fields).items()}

    def offset_of(self, content: Any) -> int:
        if self._is_parquet or not 0 <= (offset := content.address - self._mapped.address) < self._mapped.size:
            raise _NotInPlace
        return offset

    def index(self, place: Callable[[Any], int]) -> ShardIndex:
        """`place` gives the offset at which a buffer can be read."""
        index = ShardIndex(unused=set(self._schema.names) - set(self._columns.values()))
        names, row = self._class_names(), 0
        for batch in self._batches():
            images, paths = batch[self._columns["image"]], [None] * len(batch)
            if self._arrow.types.is_struct(images.type):
                parts = dict(zip(images.type.names, images.flatten(), strict=True))
                images, paths = parts["bytes"], parts["path"].to_pylist() if "path" in parts else paths
            is_large = self._arrow.types.is_large_binary(images.type)
            _, ends, content = images.buffers()
            ends = np.frombuffer(
                ends, np.int64 if is_large else np.int32, len(images) + 1, images.offset * (8 if is_large else 4)
            )
            first = place(content[ends[0] : ends[-1]]) - int(ends[0]) if ends[-1] > ends[0] else 0
            labels, groups = (self._texts(batch, role) for role in ("label", "group"))
            for start, size, name, label, group in zip(
                ends.tolist(), np.diff(ends).tolist(), paths, labels, groups, strict=False
            ):
                if size:
                    key = f"{row}:{name}" if name else str(row)
                    index.add(key.replace("\0", "").encode(), first + start, size, names.get(label, label), group)
                elif name:
                    raise UserError(
                        f"{self._path}, row {row}, names {name} but does not hold it. Name the images' folder or a "
                        "manifest instead, or save the data set with save_to_disk, which embeds them."
                    )
                else:
                    index.passed_over["row without an image"] += 1
                row += 1
        if not self._is_parquet and not self._mapped[-8:].to_pybytes().endswith((b"ARROW1", _END_OF_STREAM)):
            index.damage = f"{self._path} is truncated: it ends after {row:,} rows, without the end of the stream"
        self._arrow.default_memory_pool().release_unused()
        return index

    def _column(self, role: str, chosen: str | None) -> str | None:
        found = self._schema.names
        fits = self._holds_images if role == "image" else self._holds_labels
        usable = [each.name for each in self._schema if fits(each.type)]
        wanted = [column_key(chosen)] if chosen else COLUMNS[role]
        by_key = {column_key(name): name for name in usable}
        if named := [by_key[key] for key in wanted if key in by_key]:
            return named[0]
        if role == "image" and len(usable) == 1 and not chosen:
            return usable[0]
        if role == "image" and not usable:
            raise UserError(f"{self._path} has no column of encoded images, only {listed(found)}. Choose another file.")
        if chosen or role == "image":
            raise UserError(f"Set data.fields.{role} to one of these columns of {self._path}: {listed(usable)}.")
        return None

    def _holds_images(self, kind: Any) -> bool:
        types = self._arrow.types
        if types.is_struct(kind) and "bytes" in kind.names:
            kind = kind.field("bytes").type
        return types.is_binary(kind) or types.is_large_binary(kind)

    def _holds_labels(self, kind: Any) -> bool:
        types = self._arrow.types
        return not (types.is_nested(kind) or types.is_temporal(kind) or self._holds_images(kind))

    def _texts(self, batch: Any, role: str) -> list[str]:
        if not (column := self._columns[role]):
            return [""] * len(batch)
        return [as_label(value, f"The column {column} of {self._path}") for value in batch[column].to_pylist()]

    def _class_names(self) -> dict[str, str]:
        """`datasets` stores a class as its number, and the names in the schema."""
        about = json.loads((self._schema.metadata or {}).get(b"huggingface", "{}"))
        for key in ("info", "features", self._columns["label"], "names"):
            about = about.get(key) if isinstance(about, dict) else None
        names = about or []
        is_unique = len(set(names)) == len(names)  # ImageNet has two classes called crane
        return {str(number): name if is_unique else f"{number} {name}" for number, name in enumerate(names)}

    def _reader(self) -> Any:
        arrow = self._arrow
        if self._is_parquet:  # not mapped, so that its pages do not count as this process's memory
            return arrow.parquet.ParquetFile(self._path, buffer_size=1 << 20, pre_buffer=False)
        is_stream = self._mapped[:6].to_pybytes() != b"ARROW1"
        return (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(self._mapped)

    def _batches(self) -> Iterator[Any]:
        with self._reading():
            reader = self._reader()
            if self._is_parquet:
                columns = [*set(filter(None, self._columns.values()))]
                yield from reader.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            elif hasattr(reader, "get_batch"):
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from reader

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, OSError) as error:
            raise UserError(f"{self._path} is truncated or unreadable ({error}). Copy or download it again.") from error
