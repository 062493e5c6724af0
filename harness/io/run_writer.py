"""Writes a run's folder: its lock, `run.json`, `config.yaml` and `export/`. Only rank 0 has a writer."""

import errno
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from harness.config.record import Settings, flattened
from harness.errors import UserError
from harness.io import lock
from harness.io.files import staged_folder, truncate_after, write_atomic
from harness.io.run_folder import FORMAT_VERSION, RunFolder
from harness.redaction import redact, redact_diff

_RESERVE, _RESERVE_BYTES = ".reserve", 1 << 18
_UNFINISHED = ("running", "killed", "failed", "stopped")
log = logging.getLogger(__name__)


class RunFolderWriter:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.metadata: dict[str, Any] = {}  # run.json
        self._deferred: dict[Path, str] | None = None

    @property
    def has_written(self) -> bool:
        return bool(self.metadata) and self._deferred is None

    def lock(self) -> None:
        lock.lock(self.folder.path)

    def unlock(self) -> None:
        self.release_reserve(whole=True)
        lock.unlock(self.folder.path)

    def set_reserve_aside(self) -> None:
        try:
            (self.folder.path / _RESERVE).write_bytes(os.urandom(_RESERVE_BYTES))  # zeros could be compressed away
        except OSError as error:
            self.release_reserve(whole=True)
            if error.errno != errno.EFBIG:  # the disk is full already, so nothing that is trained could be kept
                raise
            log.info("No space was set aside for a full disk: %s", error)

    def release_reserve(self, *, whole: bool = False) -> None:
        """So that the run's last records fit on a full disk. A part stays for `run.json`, unless `whole`."""
        if whole:
            (self.folder.path / _RESERVE).unlink(missing_ok=True)
        elif (self.folder.path / _RESERVE).exists():
            os.truncate(self.folder.path / _RESERVE, _RESERVE_BYTES // 2)

    def create(self, settings: Settings) -> None:
        """Start a run. A folder is reused only if its run ended before it recorded any result."""
        folder = self.folder
        if folder.has_results:
            raise UserError(
                f"{folder.path} already holds a run. Continue it with resume=auto, or choose another hydra.run.dir."
            )
        ours = (folder.config, folder.metrics, folder.export, folder.diag.path, folder.checkpoints.path)
        if not self._holds_a_failed_start() and any(path.exists() for path in ours):
            raise self._occupied()
        self.update(version=FORMAT_VERSION, status="running", started=timestamp())
        self._write_settings(settings)

    def reopen(self, metadata: dict[str, Any], settings: Settings) -> None:
        """Continue a run. Writes are deferred until `commit_resume`, so a resume that is refused changes nothing."""
        self._deferred = {}
        self.metadata = {
            name: value for name, value in metadata.items() if name not in ("ended", "error", "stopped_by")
        }
        self.update(status="running")
        self._write_settings(settings)

    def keep_finished_records(self) -> None:
        """Before a finished run goes on: its metrics may be cut, and its calibration is of the old weights."""
        folder, suffix = self.folder, f"-before-resume{len(self.metadata['resumes'])}"
        shutil.copyfile(folder.metrics, folder.metrics.with_stem(folder.metrics.stem + suffix))
        if (calibration := folder.calibration(None)).exists():
            calibration.rename(calibration.with_stem(calibration.stem + suffix))

    def commit_resume(self, last: int, *, keep_export: bool) -> None:
        """Make the deferred writes, and delete what was recorded after step `last`, which will be recorded again."""
        folder, deferred, self._deferred = self.folder, self._deferred or {}, None
        for path, text in deferred.items():
            self._write(path, text)
        diag = folder.diag
        of_ranks = (path for rank in diag.ranks().values() for path in (rank.phases, rank.memory))
        for path in (folder.metrics, folder.alerts, diag.indices, diag.stragglers, diag.actions, *of_ranks):
            truncate_after(path, last)
        for media_step, path in folder.media_files():
            if media_step > last:
                path.unlink()
        if folder.export.exists() and not keep_export:
            folder.export.rename(folder.path / f"export-before-resume{len(self.metadata['resumes'])}")

    def update(self, **metadata: Any) -> None:
        self.metadata |= redact(metadata)
        self._write(self.folder.run_json, json.dumps(self.metadata, indent=2) + "\n")

    def close(self, status: str, **metadata: Any) -> None:
        self.release_reserve(whole=True)
        self.update(status=status, ended=timestamp(), **metadata)

    def write_diff(self, diff: str, attempt: int) -> str:
        """Returns the file's name. The first attempt is 0."""
        name = f"code-{attempt}.diff" if attempt else "code.diff"
        self._write(self.folder.path / name, redact_diff(diff))
        return name

    @contextmanager
    def exporting(self) -> Iterator[Path]:
        """Yields a temporary folder, which becomes `export/` once it is complete."""
        try:
            with staged_folder(self.folder.export, self.folder.path / ".export.partial") as partial:
                yield partial
        finally:
            self.release_reserve()

    def _write(self, path: Path, text: str) -> None:
        if self._deferred is None:
            write_atomic(path, text)
        else:
            self._deferred[path] = text

    def _write_settings(self, settings: Settings) -> None:
        recorded, given = redact(settings), flattened(settings)
        self.update(hidden=[key for key, value in flattened(recorded).items() if value != given[key]])
        self._write(self.folder.config, f"# version: {FORMAT_VERSION}\n{OmegaConf.to_yaml(recorded)}")

    def _holds_a_failed_start(self) -> bool:
        try:
            return self.folder.is_run and self.folder.read_metadata()["status"] in _UNFINISHED
        except (UserError, KeyError):  # someone else's run.json
            raise self._occupied() from None

    def _occupied(self) -> UserError:
        return UserError(
            f"{self.folder.path} already holds a run's files. Choose another hydra.run.dir, or move them away."
        )


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
