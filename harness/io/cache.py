"""What all caches share: a complete entry needs no write access, and a folder that fails is named with its key."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from harness.errors import UserError

MOVE_IT = "Set data.cache_dir or HARNESS_CACHE to a folder that is writable and has room."


@contextmanager
def using_cache(name: str, root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"The {name} in {root} cannot be used ({error}). {MOVE_IT}") from error


def check_writable(folder: Path) -> None:
    """Raises `OSError` now, rather than after the work whose result is to be stored."""
    folder.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=folder).close()
