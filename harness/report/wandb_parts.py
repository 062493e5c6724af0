"""The folders under a run's `wandb/`. Each launch writes one, and all are parts of one W&B run."""

import json
import logging
import os
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_FILE_HEADER_BYTES, _BLOCK_BYTES = 7, 1 << 15
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
_ENDS_A_RECORD = (1, 4)  # the kinds "full" and "last"
_RECORDS_TO_NAME_A_RUN = 2
_NEARLY_FULL_BYTES = 1 << 20


def parts_of(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("wandb/*run-*-*"), key=lambda part: part.name.partition("run-")[2])


def unsynced(parts: Sequence[Path]) -> list[Path]:
    """Those recorded offline that `wandb sync` has yet to upload."""
    return [part for part in parts if part.name.startswith("offline") and not any(part.glob("*.wandb.synced"))]


def repair(parts: Sequence[Path]) -> None:
    """`wandb sync` stops at a part that a kill cut short, and leaves out all later ones.

    So each is cut to its complete records, and one that does not even name its run is deleted.
    """
    for part in unsynced(parts):
        path = next(part.glob("*.wandb"), None)
        count, end = _complete_records(path) if path else (0, 0)
        if path is None or count < _RECORDS_TO_NAME_A_RUN:
            shutil.rmtree(part)
        elif end < path.stat().st_size:
            os.truncate(path, end)


def _complete_records(path: Path) -> tuple[int, int]:
    """Their count and where they end. The file is a LevelDB log: records in chunks, which never cross a block."""
    count, end, position, size = 0, 0, _FILE_HEADER_BYTES, path.stat().st_size
    with path.open("rb") as file:
        while position + _CHUNK_HEADER.size <= size:
            file.seek(position)
            _, length, kind = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
            position += _CHUNK_HEADER.size + length
            if kind in _ENDS_A_RECORD and position <= size:
                count, end = count + 1, position
            if (left := -position % _BLOCK_BYTES) < _CHUNK_HEADER.size:
                position += left
    return count, end


def ends_with_exit(part: Path) -> bool:
    """Reading a part takes a second, so it is taken to be whole unless its disk is nearly full."""
    return shutil.disk_usage(part).free > _NEARLY_FULL_BYTES or any(True for _ in _records(part, "exit"))


def last_step_in(parts: Sequence[Path]) -> int:
    """-1 if none has a row."""
    return next((step for step in map(_last_step, reversed(parts)) if step >= 0), -1)


def upload(parts: Sequence[Path], seconds: float) -> bool:
    """Whether all have arrived."""
    command = [sys.executable, "-m", "wandb", "sync", *(str(part.absolute()) for part in parts)]
    run = parts[0].parents[1]  # it writes its log to `wandb/` in its working directory
    try:
        done = subprocess.run(
            command, cwd=run, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds, check=False
        )
        log.info("wandb sync: %s", (done.stdout + done.stderr).decode(errors="replace"))
    except subprocess.TimeoutExpired:
        log.info("wandb sync did not end within %g s.", seconds)
    return not unsynced(parts)


def _last_step(part: Path) -> int:
    return max((row.get("item", {}).get("step", -1) for row in _records(part, "history")), default=-1)


def _records(part: Path, kind: str) -> Iterator[dict[str, Any]]:
    """On a truncated file, the reader fails after the complete records."""
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(part)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as reader:
        records = (json.loads(line) for line in reader.stdout or () if f'"{kind}"' in line)
        yield from (record[kind] for record in records if kind in record)
