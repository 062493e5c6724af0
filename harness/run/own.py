"""The config sections that stand for a user's own loss, collator, data source and observer."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import yaml

from harness.data.config import TextConfig
from harness.data.loader_config import CollatorConfig
from harness.errors import UserError
from harness.losses.config import LossConfig, Quality, Workshop
from harness.plugins import Plugin

if TYPE_CHECKING:
    from pathlib import Path

    from harness.data.batch import Collator
    from harness.data.examples import Splits
    from harness.engine.loss import AnyLoss
    from harness.engine.observer import Observer
    from harness.models.source import ModelSource
    from harness.world import World

_OF_RECORDS = ("eval_path", "eval_fraction", "eval_max_examples", "overlong", "skip_broken", "use_template")


@dataclass(frozen=True)
class OwnLoss(Plugin, LossConfig):
    offers = ("workshop",)

    @property
    def quality(self) -> Quality:  # type: ignore[override]
        return Quality(*getattr(self.call.target, "quality", LossConfig.quality))

    @property
    def reads_pairs(self) -> bool:  # type: ignore[override]
        return getattr(self.call.target, "reads_pairs", False)

    def build(self, workshop: Workshop) -> AnyLoss:
        from harness.engine.loss import Loss

        return self.make(Loss, workshop=workshop)


@dataclass(frozen=True)
class OwnCollator(Plugin, CollatorConfig):
    def build(self) -> Collator[Any]:
        from harness.data.batch import Collator

        return self.make(Collator)


@dataclass(frozen=True)
class OwnData(Plugin, TextConfig):
    """The target gives records, which are then read like a JSON Lines file; or finished `Splits`, of any kind."""

    offers = ("source",)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        from harness.run.compose import CONF

        return yaml.safe_load((CONF / "data" / "text.yaml").read_text(encoding="utf-8"))

    def __post_init__(self) -> None:
        if self.path is not None and "path" not in self.call.keys:
            raise UserError(f"{self.call.key} takes no `path`, so data.path would be ignored. Drop one of them.")

    def check_paths(self) -> None:
        """What `path` means is the target's business."""

    def load(self, loss: LossConfig, source: ModelSource) -> Splits[Any]:
        from harness.data.examples import Splits

        ours: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(TextConfig)}
        if isinstance(made := self.run(source=source), Splits):
            defaults = self.defaults()
            changed = (name for name in _OF_RECORDS if name not in self.call.keys and ours[name] != defaults[name])
            notes = {"warnings": [f"data.{name} has no effect: {self.call.key} makes the splits." for name in changed]}
        else:
            ours["path"] = str(self._spool(made))
            made, notes = loss.load_data(TextConfig(**ours), source), {}
        return replace(made, summary={"source": self.call.target.__name__, **notes, **made.summary})

    def _spool(self, records: Iterable[Any]) -> Path:
        """Named by its contents, so that the token cache recognises it."""
        (folder := self.cache_root() / "records-v1").mkdir(parents=True, exist_ok=True)
        partial, digest = folder / f".{uuid.uuid4().hex}.partial", hashlib.sha256()
        try:
            with partial.open("wb") as file:
                for number, record in enumerate(records, start=1):
                    digest.update(line := self._as_line(number, record))
                    file.write(line)
            return partial.replace(folder / f"{digest.hexdigest()[:32]}.jsonl")
        finally:
            partial.unlink(missing_ok=True)

    def _as_line(self, number: int, record: Any) -> bytes:
        try:
            return f"{json.dumps(record)}\n".encode()
        except TypeError as error:
            raise UserError(f"Record {number} of {self.call.key} must hold only JSON's types: {error}.") from error


@dataclass(frozen=True)
class OwnObserver(Plugin):
    offers = ("world", "folder")

    def build(self, world: World, folder: Path) -> Observer:
        from harness.engine.observer import Observer

        return self.make(Observer, world=world, folder=folder)
