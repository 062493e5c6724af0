"""The lock that a live run holds on its folder. It ends with its process, so it also tells a killed run apart."""

import errno
import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from harness.errors import UserError

_NAME = ".lock"
_HELD_BY_ANOTHER = (errno.EACCES, errno.EAGAIN)
_held: dict[Path, BinaryIO] = {}  # by this process, which would lose a lock if it opened and closed the file again


def lock(folder: Path, key: str = "hydra.run.dir") -> None:
    """Held until `unlock`, or until this process ends in any way. Child processes do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / _NAME).open("ab")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if error.errno in _HELD_BY_ANOTHER:
            raise UserError(f"Another job is running in {folder}. Stop it, or choose another {key}.") from None
        raise UserError(
            f"{folder} cannot be locked ({error.strerror}), so two jobs could overwrite each other. "
            f"Set {key} to a file system with locks; on Lustre, mount it with `flock`."
        ) from error
    _held[folder.resolve()] = file


def unlock(folder: Path) -> None:
    if file := _held.pop(folder.resolve(), None):
        file.close()


def may_be_locked(folder: Path) -> bool:
    """Tests without locking, so that a job that starts at this moment is not refused."""
    if folder.resolve() in _held:
        return True
    try:
        with (folder / _NAME).open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:  # it is held, or this account or file system cannot tell
        return not isinstance(error, FileNotFoundError)
    return False
