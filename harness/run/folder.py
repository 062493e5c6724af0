"""The run folder: where each file lies, and `run.json`."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from harness.errors import UserError
from harness.run.redact import redact

FORMAT_VERSION = 1
_WRITTEN_BY_A_RUN = ("config.yaml", "metrics.jsonl", "export", "diag")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.export = path / "export"
        self.diag = path / "diag"
        self._run_json = path / "run.json"
        self._record: dict[str, Any] = {}

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank{rank}.log"

    def rank_diag(self, rank: int) -> Path:
        return self.diag / f"rank{rank}"

    def claim(self, settings: dict[str, Any]) -> None:
        """Rank 0 alone. A folder is taken again only if its run ended before it recorded anything."""
        if self._holds_only_a_false_start():
            self._run_json.unlink()
        elif any((self.path / name).exists() for name in _WRITTEN_BY_A_RUN):
            raise self._taken()
        try:
            self._run_json.touch(exist_ok=False)
        except FileExistsError:
            raise self._taken() from None
        self.update(version=FORMAT_VERSION, status="running", started=_now())
        self.write_text("config.yaml", f"# version: {FORMAT_VERSION}\n{OmegaConf.to_yaml(redact(settings))}")

    def update(self, **facts: Any) -> None:
        self._record |= redact(facts)
        self.write_text(self._run_json.name, json.dumps(self._record, indent=2) + "\n")

    def facts(self, *names: str) -> dict[str, Any]:
        return {name: self._record[name] for name in names}

    def close(self, status: str, **facts: Any) -> None:
        self.update(status=status, ended=_now(), **facts)

    def write_text(self, name: str, text: str) -> None:
        """A reader sees the old file or the new one, never a part."""
        partial = self.path / f".{name}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.path / name)

    @contextmanager
    def exporting(self) -> Iterator[Path]:
        """`export/` appears only once it is whole."""
        partial = self.path / ".export.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        yield partial
        partial.rename(self.export)

    def _holds_only_a_false_start(self) -> bool:
        if not self._run_json.exists() or (self.path / "metrics.jsonl").exists():
            return False
        try:
            return json.loads(self._run_json.read_text(encoding="utf-8"))["status"] in ("failed", "stopped")
        except (ValueError, KeyError, TypeError):
            raise self._taken() from None

    def _taken(self) -> UserError:
        return UserError(f"{self.path} already holds a run's files. Choose another hydra.run.dir, or move them away.")


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
