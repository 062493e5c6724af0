"""The config classes that wrap a user's own loss, collator, data source and observer."""

from __future__ import annotations

import hashlib
import inspect
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from tempfile import TemporaryFile
from types import MethodType
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from harness.config.compose import CONF, resolve
from harness.config.targets import Plugin
from harness.data.config import TextConfig
from harness.data.loader_config import CollatorConfig
from harness.errors import UserError
from harness.io.cache import using_cache
from harness.io.digests import file_digest
from harness.io.files import replacing
from harness.losses.config import BuildContext, LossConfig, Panel, Quality

if TYPE_CHECKING:
    from pathlib import Path

    from harness.data.batch import Collator
    from harness.data.examples import Splits
    from harness.distributed.world import World
    from harness.engine.loss import AnyLoss
    from harness.engine.observer import Observer
    from harness.models.source import ModelSource

log = logging.getLogger(__name__)

_FROM_TARGET = ("quality", "reads_pairs", "may_change_on_resume", "path_keys", "panels")
_ONLY_FOR_RECORDS = (
    *("eval_path", "eval_sets", "eval_fraction", "eval_max_examples", "limit", "overlong", "skip_broken"),
    *("use_template", "format"),
)


@dataclass(frozen=True)
class PluginLoss(Plugin, LossConfig):
    """The target may set any of the class attributes in `_FROM_TARGET`, as a `LossConfig` would."""

    provides = ("workshop",)  # the name of `context` in version 0.1
    takes_adapter = True

    def __post_init__(self) -> None:
        declared = {name: getattr(self.call.target, name, getattr(self, name)) for name in _FROM_TARGET}
        vars(self).update(declared, quality=Quality(*declared["quality"]))
        vars(self).update(panels=tuple(Panel(*each) for each in declared["panels"]))

    @classmethod
    def provided(cls, target: Callable[..., Any], config_keys: Mapping[str, Any]) -> list[str]:
        """A parameter `context` that has a default or a value in the config is an ordinary key."""
        context = inspect.signature(target).parameters.get("context")
        is_ours = context is not None and context.default is context.empty and "context" not in config_keys
        return super().provided(target, config_keys) + ["context"] * is_ours

    def build(self, context: BuildContext) -> AnyLoss:
        from harness.engine.loss import Loss
        from harness.models.language_model import LanguageModel

        loss = self.instantiate(Loss, context=context, workshop=context)
        if context.adapter.enabled and not loss.trainable_models():
            self._add_adapter(loss, context)
        trained = [each for each in loss.modules() if isinstance(each, LanguageModel)]
        if context.world.is_main and any(each.routers and each.routers.own_weight for each in trained):
            message = "%s is a mixture of experts. Unlike SFT and DPO, %s gets no balance loss for its routers."
            log.warning(message, context.source.name, self.call.key)
        return loss

    def _add_adapter(self, loss: AnyLoss, context: BuildContext) -> None:
        """For a loss that uses `LanguageModel.load`. Its own `export` would not know the adapter's names."""
        from harness.engine.loss import Loss
        from harness.models.language_model import LanguageModel

        for name, module in list(loss.named_modules()):
            if isinstance(module, LanguageModel) and any(weight.requires_grad for weight in module.parameters()):
                for weight in module.parameters():
                    weight.data = weight.data.to(context.dtype)
                loss.set_submodule(name, context.as_trainable(module.model))
        if not loss.trainable_models():
            raise UserError(
                f"adapter=lora finds no language model to adapt in {self.call.key}. "
                "Load one with `context.trainable_model()`, or drop the adapter."
            )
        loss.export = MethodType(Loss.export, loss)  # type: ignore[method-assign]


@dataclass(frozen=True)
class PluginCollator(Plugin, CollatorConfig):
    def build(self) -> Collator[Any]:
        from harness.data.batch import Collator

        return self.instantiate(Collator)


@dataclass(frozen=True)
class PluginData(Plugin, TextConfig):
    """The target gives records, which are then read like a JSON Lines file; or finished `Splits`, of any kind."""

    provides = ("source",)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return resolve(OmegaConf.create((CONF / "data" / "text.yaml").read_text(encoding="utf-8")))  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        if self.mix:
            raise UserError(f"{self.call.key} is the only source, so data.mix would be ignored. Drop one of them.")
        if self.path is not None and "path" not in self.call.arguments:
            raise UserError(f"{self.call.key} takes no `path`, so data.path would be ignored. Drop one of them.")

    def check_paths(self) -> None:
        """Only the target knows what `path` means."""

    def load(self, loss: LossConfig, source: ModelSource) -> Splits[Any]:
        from harness.data.examples import Splits

        ours: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(TextConfig)}
        if isinstance(result := self.invoke(source=source), Splits):
            defaults = self.defaults()
            changed = (
                name for name in _ONLY_FOR_RECORDS if name not in self.call.arguments and ours[name] != defaults[name]
            )
            notes = {"warnings": [f"data.{name} has no effect: {self.call.key} makes the splits." for name in changed]}
        else:
            ours["path"] = str(self._write_records(result))
            result, notes = loss.load_data(TextConfig(**ours), source), {}
        return replace(result, summary={"source": self.call.target.__name__, **notes, **result.summary})

    def _write_records(self, records: Iterable[Any]) -> Path:
        """Named by its contents, so that the token cache recognises it."""
        folder, digest = self.cache_root() / "records-v1", hashlib.sha256()
        with TemporaryFile() as spool:  # not in the cache, which may be read-only and hold them already
            for number, record in enumerate(records, start=1):
                digest.update(line := self._as_line(number, record))
                spool.write(line)
            path = folder / f"{digest.hexdigest()[:32]}.jsonl"
            with using_cache("cache of records", self.cache_root()):
                if not (path.is_file() and file_digest(path, self.cache_root()) == digest.hexdigest()):
                    folder.mkdir(parents=True, exist_ok=True)
                    spool.seek(0)
                    with replacing(path) as file:
                        shutil.copyfileobj(spool, file)
        return path

    def _as_line(self, number: int, record: Any) -> bytes:
        try:
            return f"{json.dumps(record)}\n".encode()
        except TypeError as error:
            raise UserError(f"Record {number} of {self.call.key} must hold only JSON's types: {error}.") from error


@dataclass(frozen=True)
class PluginObserver(Plugin):
    provides = ("world", "folder")

    def build(self, world: World, folder: Path) -> Observer:
        from harness.engine.observer import Observer

        return self.instantiate(Observer, world=world, folder=folder)
