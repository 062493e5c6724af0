import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from harness.data.images.decode import BrokenImage, ImageDecoder

ORANGE, WHITE = (240, 120, 20), (255, 255, 255)


@pytest.fixture
def decode(configure, tmp_path):
    def decode(image, name, channels=3, min_side=1000, save=None, **settings):
        path = tmp_path / name
        path.write_bytes(image) if isinstance(image, bytes) else image.save(path, **save or {})
        return np.asarray(ImageDecoder(configure(tmp_path, **settings), channels).from_file(str(path), min_side))

    return decode


def flat(mode, colour, size=(16, 16)):
    return Image.new(mode, size, colour)


def png(width, height, depth, rows):
    """In RGB, written by hand as Pillow writes neither 16-bit colour nor a false size."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("image", "name", "save", "wanted"),
    [
        (flat("RGB", ORANGE), "a.JPG", {"quality": 98}, ORANGE),
        (flat("RGB", ORANGE), "a.webp", {"lossless": True}, ORANGE),
        (flat("RGB", ORANGE), "a.Tif", {}, ORANGE),
        (flat("RGB", ORANGE), "misnamed.jpg", {"format": "PNG"}, ORANGE),
        (flat("L", 77), "grey.png", {}, (77, 77, 77)),
        (flat("1", 1), "bits.png", {}, WHITE),
        (flat("RGB", ORANGE).quantize(), "palette.png", {}, ORANGE),
        (flat("RGB", ORANGE).quantize(), "clear-palette.png", {"transparency": 0}, WHITE),
        (flat("RGBA", (0, 0, 0, 128)), "half-clear.png", {}, (127, 127, 127)),
        (flat("LA", (0, 0)), "clear-grey.png", {}, WHITE),
        (flat("CMYK", (15, 135, 235, 0)), "print.jpg", {"quality": 98}, ORANGE),
        (flat("CMYK", (15, 135, 235, 0)), "print.tiff", {}, ORANGE),
        (flat("I;16", 100 * 257), "deep.png", {}, (100, 100, 100)),
        (Image.frombytes("I;16B", (1, 1), b"\x64\x00"), "big-endian.tif", {}, (100, 100, 100)),
        (png(1, 1, 16, b"\0" + struct.pack(">3H", *(257 * level for level in ORANGE))), "deep-rgb.png", {}, ORANGE),
        (flat("F", 0.4), "float.tif", {}, (102, 102, 102)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_file_gives_its_colour(decode, image, name, save, wanted):
    assert decode(image, name, save=save)[0, 0].tolist() == pytest.approx(wanted, abs=2)


def test_a_grey_model_gets_luma_and_the_background_is_the_users(decode):
    assert decode(flat("RGB", ORANGE), "a.png", channels=1)[0, 0] == 144
    assert decode(flat("RGBA", (9, 9, 9, 0)), "b.png", background=0).max() == 0


def test_the_window_spreads_deep_values_and_leaves_bytes_alone(decode):
    ramp = Image.fromarray(np.array([[500, 1000, 2000, 3000, 60000]], np.uint16))
    assert decode(ramp, "a.png", channels=1, window=[1000, 3000]).tolist() == [[0, 0, 128, 255, 255]]
    assert decode(flat("L", 77), "b.png", window=[1000, 3000]).max() == 77
    colour = png(1, 1, 16, b"\0" + struct.pack(">3H", 0, 8 * 257, 16 * 257))
    assert decode(colour, "c.png", window=[0, 16 * 257])[0, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_a_photo_taken_sideways_stands_upright(decode, name):
    pixels = np.zeros((16, 48), np.uint8)
    pixels[:, :16] = 255  # the stored left side is the scene's top
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = decode(Image.fromarray(pixels), name, channels=1, save={"exif": exif})
    assert upright.shape == (48, 16)
    assert upright[:12].min() > 200 > 50 > upright[20:].max()


def test_a_large_jpeg_is_decoded_no_larger_than_needed(decode):
    assert decode(flat("RGB", ORANGE, (800, 400)), "a.jpg", min_side=90).shape == (100, 200, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not an image"),
        (b"<html>Not found</html>", "is not an image"),
        (png(64, 64, 8, bytes(range(256)) * 49)[:-60], "cannot be read"),
        (png(9000, 9000, 8, b""), "9000 x 9000, has more pixels than data.max_pixels"),
        (png(10**5, 10**5, 8, b""), "has more pixels than data.max_pixels"),
        (flat("F", 900.0), "data.window"),
    ],
    ids=["empty", "html", "cut", "large", "huge", "unscaled"],
)
def test_a_broken_file_is_named(decode, content, message):
    with pytest.raises(BrokenImage, match=rf"bad\.tif.*{message}"):
        decode(content, "bad.tif")


def test_a_pipe_is_not_waited_for(configure, tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(BrokenImage, match="not a regular file"):
        ImageDecoder(configure(), 3).from_file(str(tmp_path / "a.png"), 1)
