"""Lists a tar file's members from their headers. `tarfile` takes ten times as long, and passes over a truncation."""

import os
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

_BLOCK = 512
_END = bytes(_BLOCK)
_FILES, _FOLDER, _PAX, _GNU_NAME, _OTHER_METADATA = b"0\x007", b"5"[0], b"x"[0], b"L"[0], b"gKV"
_MAX_METADATA_BYTES = 1 << 20
_MAX_PADDING = 2 << 20
_PAX_LENGTH = re.compile(rb"(\d+) (\w[^=]*)=")


class BrokenTar(Exception):
    """The message completes a sentence that begins with the file's name."""


class Member(NamedTuple):
    name: bytes
    offset: int  # of its content
    size: int  # -1 for a link or a device, which has none


def members(file: IO[bytes]) -> Iterator[Member]:
    """In the formats ustar, GNU and pax, without folders."""
    descriptor, at, extended = file.fileno(), 0, dict[bytes, bytes]()
    length = os.fstat(descriptor).st_size
    while len(header := os.pread(descriptor, _BLOCK, at)) == _BLOCK:
        if header == _END:
            padding = os.pread(descriptor, _MAX_PADDING + 1, at)
            if (zeros := len(padding) - len(padding.lstrip(b"\0"))) > _MAX_PADDING:
                raise BrokenTar(f"is truncated: it has only zeros from byte {at:,}, as an unfinished download does")
            if zeros == len(padding):
                return
            at += zeros // _BLOCK * _BLOCK  # archives were joined with `cat`
            continue
        size, kind, start = _checked_size(header, at), header[156], at + _BLOCK
        size = int(extended.get(b"size", size))
        if start + size > length:
            break
        if kind in (_PAX, _GNU_NAME):
            content = os.pread(descriptor, min(size, _MAX_METADATA_BYTES), start)
            extended = _pax_records(content) if kind == _PAX else {b"path": content.rstrip(b"\0")}
        elif kind not in _OTHER_METADATA:
            if kind != _FOLDER:
                yield Member(extended.get(b"path") or _name(header), start, size if kind in _FILES else -1)
            extended = {}
        at = start + -(-size // _BLOCK) * _BLOCK
    raise BrokenTar(f"is truncated: it ends after {length:,} bytes, without the end of the archive")


def _checked_size(header: bytes, at: int) -> int:
    try:
        if int(header[148:156].strip(b"\0 "), 8) == sum(header.translate(None, b"\0")) - sum(header[148:156]) + 8 * 32:
            return int.from_bytes(header[125:136]) if header[124] == 0x80 else int(header[124:136].strip(b"\0 "), 8)
    except ValueError:
        pass  # it is no header, as when its checksum is wrong
    raise BrokenTar(f"is damaged at byte {at:,}" if at else "is not an uncompressed tar file")


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _pax_records(content: bytes) -> dict[bytes, bytes]:
    """Each is `LENGTH KEY=VALUE` and a newline."""
    records, at = {}, 0
    while (record := _PAX_LENGTH.match(content, at)) and int(record[1]):
        at += int(record[1])
        records[record[2]] = content[record.end() : at - 1]
    return records
