"""The run folder: where each file lies, who may write there, and `run.json`."""

import errno
import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from omegaconf import OmegaConf

from harness.errors import UserError
from harness.files import write_whole
from harness.run.redact import redact
from harness.run.settings import Plain

FORMAT_VERSION = 1
_WRITTEN_BY_A_RUN = ("config.yaml", "metrics.jsonl", "export", "diag", "checkpoints")


class RunFolder:
    """Only rank 0 writes through it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.export = path / "export"
        self.diag = path / "diag"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.run_json = path / "run.json"
        self._record: dict[str, Any] = {}
        self._held_back: dict[str, str] | None = None
        self._lock: BinaryIO | None = None

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank{rank}.log"

    @property
    def has_results(self) -> bool:
        return self.run_json.exists() and (self.metrics.exists() or self.checkpoints.exists())

    def lock(self) -> None:
        """Held until `unlock` or this process's death, however it dies. Child processes do not inherit it."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / ".lock").open("ab")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.unlock()
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"Another job is running in {self.path}. Stop it, or choose another hydra.run.dir."
                ) from None
            raise UserError(
                f"{self.path} cannot be locked ({error.strerror}), so two jobs could overwrite each other. "
                "Set hydra.run.dir to a file system with locks; on Lustre, mount it with `flock`."
            ) from error

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def claim(self, settings: Plain) -> None:
        """Start a run. A folder is taken again only if its run ended before it recorded anything."""
        if self.has_results:
            raise UserError(
                f"{self.path} already holds a run. Continue it with resume=auto, or choose another hydra.run.dir."
            )
        if not self._holds_a_false_start() and any((self.path / name).exists() for name in _WRITTEN_BY_A_RUN):
            raise self._taken()
        self.update(version=FORMAT_VERSION, status="running", started=now())
        self._write_settings(settings)

    def reopen(self, facts: dict[str, Any], settings: Plain) -> None:
        """Continue a run. Nothing is written before `release`, so a resume that is refused changes nothing."""
        self._held_back = {}
        self._record = {name: value for name, value in facts.items() if name not in ("ended", "error", "stopped_by")}
        self.update(status="running")
        self._write_settings(settings)

    def release(self) -> None:
        held_back, self._held_back = self._held_back or {}, None
        for name, text in held_back.items():
            self.write_text(name, text)

    @property
    def is_written(self) -> bool:
        return bool(self._record) and self._held_back is None

    def update(self, **facts: Any) -> None:
        self._record |= redact(facts)
        self.write_text(self.run_json.name, json.dumps(self._record, indent=2) + "\n")

    def facts(self, *names: str) -> dict[str, Any]:
        return {name: self._record[name] for name in names if name in self._record}

    def close(self, status: str, **facts: Any) -> None:
        self.update(status=status, ended=now(), **facts)

    def write_text(self, name: str, text: str) -> None:
        if self._held_back is None:
            write_whole(self.path / name, text)
        else:
            self._held_back[name] = text

    @contextmanager
    def exporting(self) -> Iterator[Path]:
        """`export/` appears only once it is whole."""
        partial = self.path / ".export.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            yield partial
            partial.rename(self.export)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _write_settings(self, settings: Plain) -> None:
        self.write_text("config.yaml", f"# version: {FORMAT_VERSION}\n{OmegaConf.to_yaml(redact(settings))}")

    def _holds_a_false_start(self) -> bool:
        if not self.run_json.exists():
            return False
        try:
            return json.loads(self.run_json.read_text(encoding="utf-8"))["status"] in ("running", "failed", "stopped")
        except (ValueError, KeyError, TypeError):
            raise self._taken() from None

    def _taken(self) -> UserError:
        return UserError(f"{self.path} already holds a run's files. Choose another hydra.run.dir, or move them away.")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
