import bz2
import gzip
import lzma

import pytest
from xopen import zstd

from harness.errors import UserError
from harness.io.files import open_file, read_lines

TEXT = '{"text": "déjà vu, 你好"}\n' * 50
COMPRESSORS = {"plain": bytes, "gzip": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zstd": zstd.compress}


def read(path, **options):
    with open_file(path, **options) as file:
        return file.read()


@pytest.mark.parametrize("name", ["data.jsonl", "data.jsonl.gz"])
@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_the_content_decides_the_compression_and_the_encoding(tmp_path, name, compression, encoding):
    (tmp_path / name).write_bytes(COMPRESSORS[compression](TEXT.encode(encoding)))
    assert read(tmp_path / name) == TEXT
    assert read(tmp_path / name, text=False) == TEXT.encode(encoding)


@pytest.mark.parametrize("written", ["cp1252", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_wins_over_the_given_encoding(tmp_path, written):
    (tmp_path / "data").write_bytes("déjà vu".encode(written))
    assert read(tmp_path / "data", encoding="cp1252") == "déjà vu"


@pytest.mark.parametrize("compression", ["gzip", "bz2", "xz", "zstd"])
def test_a_truncated_archive_is_named(tmp_path, compression):
    (tmp_path / "cut").write_bytes(COMPRESSORS[compression](TEXT.encode())[:-12])
    with pytest.raises(UserError, match=r"Cannot read .*cut"):
        list(read_lines(tmp_path / "cut"))
