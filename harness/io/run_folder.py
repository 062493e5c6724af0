"""The layout of a run's folder and its readers. No other module spells these paths."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from yaml import YAMLError

from harness.config.record import Settings, flattened, load_yaml
from harness.config.targets import with_short_names
from harness.errors import UserError
from harness.io.checkpoints import Checkpoint, CheckpointDir
from harness.io.files import last_of_jsonl, read_json_file, read_jsonl, read_lines
from harness.io.lock import may_be_locked
from harness.redaction import HIDDEN

FORMAT_VERSION = 1  # of run.json, config.yaml, metrics.jsonl and the tables in media/


class RankDir:
    """One rank's diagnostics."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.phases = path / "phases.log"
        self.problems = path / "problems.jsonl"
        self.deps = path / "deps.json"
        self.deps_text = path / "deps.txt"
        self.deps_page = path / "deps.html"
        self.scope_stats = path / "scope_stats.jsonl"
        self.scope_stats_page = path / "scope_stats.html"
        self.last_scope = path / "last_scope.json"
        self.timeline = path / "timeline.json"
        self.memory = path / "memory.jsonl"
        self.memory_peak = path / "memory_peak.json"

    def profile(self, step: int) -> Path:
        return self.path / f"profile_step{step}.json"

    def profiles(self) -> list[Path]:
        return sorted(self.path.glob("profile_step*.json"))


class DiagDir:
    """A run's `diag/`, or the folder of a `StragglerWatch`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stragglers = path / "stragglers.jsonl"
        self.timings = path / "timings.jsonl"
        self.indices = path / "indices.jsonl"
        self.hang_report = path / "hang_report.json"
        self.actions = path / "actions.jsonl"
        self.exclude_hosts = path / "exclude_hosts.txt"
        self.timeline = path / "timeline.json"

    def drill_marker(self, kind: str | None) -> Path:
        """It exists once a one-off fault has been injected."""
        return self.path / f"drill-{kind}.done"

    def rank(self, rank: int) -> RankDir:
        return RankDir(self.path / f"rank{rank}")

    def ranks(self) -> dict[int, RankDir]:
        """The ranks' folders that exist, in order."""
        named = {folder.name.removeprefix("rank"): folder for folder in self.path.glob("rank*/")}
        return {int(rank): RankDir(named[rank]) for rank in sorted(filter(str.isdecimal, named), key=int)}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_json = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.alerts = path / "alerts.jsonl"
        self.wall_time = path / "wall_time.json"
        self.report = path / "report.html"
        self.media = path / "media"
        self.logs = path / "logs"
        self.console_log = self.logs / "console.log"  # of a job that runs beside others
        self.export = path / "export"
        self.control = path / "control"
        self.diag = DiagDir(path / "diag")
        self.checkpoints = CheckpointDir(path / "checkpoints")

    def log(self, rank: int) -> Path:
        return self.logs / f"rank{rank}.log"

    def media_file(self, name: str, step: int, suffix: str) -> Path:
        return self.media / name.replace("/", "-") / f"step{step}.{suffix}"

    def calibration(self, checkpoint: Checkpoint | None) -> Path:
        return self.path / (f"calibration-step{checkpoint.step}.json" if checkpoint else "calibration.json")

    @property
    def is_run(self) -> bool:
        return self.run_json.is_file()

    @property
    def has_results(self) -> bool:
        return self.is_run and (self.metrics.exists() or self.checkpoints.path.exists())

    def read_metadata(self) -> dict[str, Any]:
        """`run.json`, with the status `killed` if it says `running` and no process holds the folder's lock."""
        metadata = read_json_file(self.run_json, FORMAT_VERSION)
        if metadata.get("status") == "running" and not may_be_locked(self.path):
            metadata = read_json_file(self.run_json, FORMAT_VERSION)  # it may have ended just now
            metadata |= {"status": "killed"} if metadata.get("status") == "running" else {}
        return metadata

    @classmethod
    def containing(cls, path: Path) -> "RunFolder | None":
        """The run that `path` is, or whose `diag/` holds it."""
        path = path.resolve()
        diag_dirs = [each for each in (path, *path.parents[:2]) if each == cls(each.parent).diag.path]
        candidates = map(cls, [path, *(each.parent for each in diag_dirs)])
        return next((folder for folder in candidates if folder.is_run), None)

    def read_settings(self) -> Settings:
        """`config.yaml`, with today's names for built-in parts. Empty if the run never wrote one."""
        try:
            text = "".join(read_lines(self.config)) if self.config.exists() else "{}"
            settings = load_yaml(text) or {}
        except (YAMLError, OSError) as error:
            raise UserError(f"{self.config} is not a config in YAML ({error}). Restore it from a copy.") from None
        if not isinstance(settings, dict):
            raise UserError(f"{self.config} holds no config keys. Restore it from a copy.")
        return with_short_names(settings)

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        return read_jsonl(self.metrics, FORMAT_VERSION)

    def last_metrics(self) -> dict[str, Any]:
        return last_of_jsonl(self.metrics, FORMAT_VERSION)

    def rate_at(self, step: int) -> float | None:
        return next((row.get("train/lr") for row in self.read_metrics() if row["step"] == step), None)

    def media_files(self) -> list[tuple[int, Path]]:
        """Every table and picture, with its step, in order of name."""
        steps = {path: path.stem.removeprefix("step") for path in sorted(self.media.glob("*/step*.*"))}
        return [(int(step), path) for path, step in steps.items() if step.isdecimal()]

    def suggestion(self) -> str:
        """The fix, for a path that turned out not to be a run."""
        inner = max(self.path.glob("*/run.json"), default=None) or max(self.path.glob("*/*/run.json"), default=None)
        return f"Did you mean {inner.parent}?" if inner else "Name the run folder that training printed."


@dataclass(frozen=True)
class RunRecord:
    """A run's `run.json` and `config.yaml`, as they were when it was opened."""

    folder: RunFolder
    metadata: dict[str, Any]
    settings: Settings
    checkpoint: Checkpoint | None  # if the path that was opened names one

    @classmethod
    def open(cls, path: Path) -> "RunRecord":
        """`path` is a run's folder, its `export/` or `checkpoints/`, or one of its checkpoints."""
        folder, parent = RunFolder(path := path.expanduser()), RunFolder(path.parent)
        if checkpoint := Checkpoint.at(path):
            folder = RunFolder(path.absolute().parent.parent)
        elif parent.is_run and path in (parent.export, parent.checkpoints.path):
            folder = parent
        elif RunFolder(path.parent.parent).is_run and not path.exists():
            saved = ", ".join(each.path.name for each in CheckpointDir(path.parent).checkpoints()) or "no checkpoint"
            raise UserError(f"{path} does not exist; {path.parent} has {saved}. Name the run, or a checkpoint of it.")
        if not folder.is_run:
            raise UserError(f"{folder.path} is not a run: it has no run.json. {folder.suggestion()}")
        metadata, settings = folder.read_metadata(), folder.read_settings()
        if not (settings and {"version", "status"} <= metadata.keys()):
            raise UserError(f"The run.json or config.yaml in {folder.path} is incomplete. Restore it, or train again.")
        return cls(folder, metadata, settings, checkpoint)

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def status(self) -> str:
        return self.metadata["status"]

    @property
    def hidden_keys(self) -> list[str]:
        """The config keys whose values were recorded without their secrets. Version 0.1 did not list them."""
        guessed = [key for key, value in flattened(self.settings).items() if HIDDEN in str(value)]
        return self.metadata.get("hidden", guessed)

    @property
    def revision(self) -> str:
        """Of the model: a commit of the hub, `sha256:...` for a folder, or `builtin:...`."""
        return self.metadata.get("model", {}).get("revision", "")

    @property
    def started(self) -> datetime:
        return datetime.fromisoformat(self.metadata["started"])

    @property
    def template_date(self) -> str | None:
        """The date that the chat template was given, if it may show one. Version 0.1 gave it that of the day."""
        return self.metadata.get("data", {}).get("template_date", self.started.astimezone().date().isoformat())

    @property
    def has_local_model(self) -> bool:
        return self.revision.startswith("sha256:")

    @property
    def companions(self) -> dict[str, dict[str, str]]:
        """The `name` and `revision` of each other model or adapter that the run read, by the key that named it."""
        return self.metadata.get("companions", {})

    @property
    def hub_commit(self) -> str | None:
        return self.revision if self.revision and ":" not in self.revision else None

    @property
    def working_directory(self) -> Path:
        return Path(self.metadata["working_directory"])
