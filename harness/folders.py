import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.errors import UserError


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """It appears only once it is whole, and a rename never replaces anything but an empty folder."""
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex}.partial"
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} already exists. Choose another --output, or move it away.")
        partial.mkdir(parents=True)
        yield partial
        partial.rename(path)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Choose another --output.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
