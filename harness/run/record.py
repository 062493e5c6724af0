"""A run, read back from its folder. Imports no torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from harness.data.config import TextConfig
from harness.data.text.paths import HUB_PREFIX
from harness.engine.checkpoints.shelf import Checkpoint
from harness.errors import UserError
from harness.models.config import ModelConfig
from harness.run.folder import FORMAT_VERSION, RunFolder
from harness.schema import parse


@dataclass(frozen=True)
class Inputs:
    """The sections of a run's config that say what it read."""

    model: ModelConfig
    data: TextConfig


class RunRecord:
    def __init__(self, path: Path) -> None:
        path = path.expanduser()
        self.checkpoint = Checkpoint.at(path)  # if the path names one
        if self.checkpoint:
            path = path.absolute().parent.parent
        elif path.name in ("export", "checkpoints") and (path.parent / "run.json").is_file():
            path = path.parent
        self.path, self.export = path, RunFolder(path).export
        if not (path / "run.json").is_file():
            inner = max(path.glob("*/run.json"), default=None) or max(path.glob("*/*/run.json"), default=None)
            cure = f"Did you mean {inner.parent}?" if inner else "Name the run folder that training printed."
            raise UserError(f"{path} is not a run: it has no run.json. {cure}")
        try:
            self.facts: dict[str, Any] = json.loads((path / "run.json").read_text(encoding="utf-8"))
            self.settings: Any = OmegaConf.to_container(OmegaConf.load(path / "config.yaml"))
            version, self.status = self.facts["version"], self.facts["status"]
        except (OSError, ValueError, LookupError, TypeError, YAMLError) as error:
            raise UserError(f"The record in {path} cannot be read ({error}). Restore it, or train again.") from error
        if version != FORMAT_VERSION:
            raise UserError(f"{path / 'run.json'} has version {version}. Use the Lockstep that wrote it.")

    def inputs(self, overrides: Sequence[str] = (), *, other_files: str | None = None) -> Inputs:
        """With the model at its recorded revision, and with paths that hold in any working directory.

        `other_files` takes the place of `data.path`, and then what described the run's own files is dropped.
        """
        model, data = dict(self.settings["model"]), dict(self.settings["data"])
        if self.has_local_model:
            model["name"] = self.anchored(model["name"])
        elif ":" not in self.revision:  # a commit of the hub
            model["revision"] = self.revision
        data |= {key: self.anchored(data[key]) for key in ("path", "eval_path", "cache_dir") if data[key]}
        if other_files is not None:
            data |= {"path": other_files, "eval_path": None, "file_type": "auto", "encoding": None}
            data["fields"] = dict.fromkeys(data["fields"])
        inputs = parse(Inputs, _overridden({"model": model, "data": data}, overrides))
        if inputs.model.revision == self.revision and Path(inputs.model.name).expanduser().is_dir():
            inputs = replace(inputs, model=replace(inputs.model, revision=None))  # a local copy of the hub's model
        inputs.model.check_paths()
        return inputs

    @property
    def trains_a_draft(self) -> bool:
        return "num_anchors" in self.settings["loss"]

    @property
    def revision(self) -> str:
        return self.facts.get("model", {}).get("revision", "")

    def check_target(self, name: str, revision: str) -> None:
        """Refuse a model folder whose files have changed. Naming another folder is the user's own decision."""
        if self.has_local_model and name == self.anchored(self.settings["model"]["name"]) and revision != self.revision:
            raise UserError(
                f"The model in {name} has changed since {self.path} was trained on it. "
                "Name the original with model.name=FOLDER."
            )

    @property
    def has_local_model(self) -> bool:
        return self.revision.startswith("sha256:")

    def anchored(self, path: str) -> str:
        return path if path.startswith((HUB_PREFIX, "~")) else str(Path(self.facts["working_directory"], path))


def _overridden(settings: dict[str, Any], overrides: Sequence[str]) -> Any:
    for override in overrides:
        if "=" not in override or not override.lstrip("+").startswith(("model.", "data.")):
            raise UserError(f"'{override}' does not apply to a finished run. Only model.KEY=... and data.KEY=... do.")
    try:
        changes = OmegaConf.from_dotlist([override.lstrip("+") for override in overrides])
        return OmegaConf.to_container(OmegaConf.merge(settings, changes))
    except (OmegaConfBaseException, YAMLError) as error:
        raise UserError(f"Cannot read the overrides {' '.join(overrides)}: {error}") from error
