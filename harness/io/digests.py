"""Content hashes. Those of large files are cached, so that a second start does not read them again."""

import hashlib
import inspect
import json
import logging
import time
from pathlib import Path
from typing import Any

from harness.io.files import open_file, write_atomic

_CACHED_FROM = 1 << 24  # bytes
_CLOCK_TICK = 2.0  # seconds; a file this fresh could change again and keep its time stamps
log = logging.getLogger(__name__)


def value_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path, cache_root: Path) -> str:
    status = path.stat()
    identity = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache_root / "digests" / value_digest(identity)
    try:
        if len(cached := memo.read_bytes()) == hashlib.sha256().digest_size:
            return cached.hex()
    except OSError as error:
        log.debug("No digest of %s is cached: %s", path, error)
    settled = time.time() - status.st_ctime > _CLOCK_TICK
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if settled and status.st_size >= _CACHED_FROM:
        try:
            memo.parent.mkdir(exist_ok=True)
            write_atomic(memo, digest)
        except OSError as error:  # as in a read-only cache
            log.info("%s will be read again at the next start, as its digest cannot be cached: %s", path, error)
    return digest.hex()


def source_digest(folder: Path) -> str:
    """A hash of the code in `folder` and of `open_file`, so that a cache is rebuilt when its readers change."""
    paths = [*sorted(folder.glob("*.py")), Path(inspect.getfile(open_file))]
    return value_digest([path.read_text("utf-8") for path in paths])
