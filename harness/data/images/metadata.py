"""Reads an image's orientation, and strips metadata that would stop it from being decoded."""

import struct
import zlib
from collections.abc import Iterator

from PIL import ExifTags, Image

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def upright(image: Image.Image, notes: set[str]) -> Image.Image:
    """Reads only the orientation. `ImageOps.exif_transpose` writes all tags again, and fails on any faulty one."""
    try:
        method = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parsers share no base class
        notes.add("metadata")
        method = None
    return image if method is None else image.transpose(method)


def without_metadata(content: bytes) -> Iterator[bytes]:
    """A PNG or JPEG with only what its pixels need: first with its EXIF, for the orientation, then without."""
    if content.startswith((_PNG, _JPEG)):
        parts = list(_png_chunks(content) if content.startswith(_PNG) else _jpeg_segments(content))
        for kept in (("pixels", "exif"), ("pixels",)):
            yield b"".join(part for kind, part in parts if kind in kept)


def _png_chunks(content: bytes) -> Iterator[tuple[str, bytes]]:
    yield "pixels", _PNG
    at = len(_PNG)
    while at + 12 <= len(content):
        length, name = struct.unpack_from(">I4s", content, at)
        chunk, at = content[at : at + length + 12], at + length + 12
        if name[:1].isupper() or name == b"tRNS":
            yield "pixels", chunk
        elif name == b"eXIf" and zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]:
            yield "exif", chunk


def _jpeg_segments(content: bytes) -> Iterator[tuple[str, bytes]]:
    yield "pixels", _JPEG
    at = len(_JPEG)
    while at + 4 <= len(content) and content[at] == 0xFF and content[at + 1] not in (0xDA, 0xFF):  # up to the scan
        marker, length = struct.unpack_from(">xBH", content, at)
        segment, at = content[at : at + length + 2], at + length + 2
        if marker < 0xE0 or segment[4:9] == b"Adobe":  # Adobe's segment says how the colours are coded
            yield "pixels", segment
        elif segment[4:8] == b"Exif":
            yield "exif", segment
    yield "pixels", content[at:]
