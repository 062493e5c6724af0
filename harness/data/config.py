"""Config classes for all data, and for text.

Their defaults are in conf/data/. A field that has a default here was added after version 0.1, and that default gives
the earlier behaviour to a run or a config file that lacks the key.
"""

import dataclasses
import io
import os
import re
from dataclasses import KW_ONLY, dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from annotated_types import Interval

from harness.config.fields import Fraction, Paths, PositiveInt, as_list
from harness.config.targets import register
from harness.errors import UserError
from harness.io.paths import HUB_PREFIX, HubName, find_files

_FIELDS_BY_FORMAT = (
    {"text"},
    {"input_ids", "labels", "loss_mask"},
    {"messages", "system", "tools", "chosen", "rejected"},
    {"prompt", "context", "system", "tools", "completion", "chosen", "rejected"},
)

Kind = TypeVar("Kind", bound="DataConfig")
FileType = Literal["auto", "json", "csv", "text", "parquet", "arrow"]
RecordFormat = Literal["auto", "tokens", "preference", "messages", "prompt_completion", "text"]


@dataclass(frozen=True)
class DataConfig:
    """Base of the classes that `data._target_` can name."""

    path: Paths | None
    eval_path: Paths | None
    eval_fraction: Fraction
    eval_max_examples: PositiveInt | None
    skip_broken: bool
    encoding: str | None
    cache_dir: str | None
    _: KW_ONLY
    limit: PositiveInt | None = None

    choice: ClassVar[str]  # its name in the config group `data`

    def __post_init__(self) -> None:
        _check_encoding(self.encoding)

    def as_kind(self, kind: type[Kind]) -> Kind:
        if not isinstance(self, kind):
            raise UserError(
                f"data={self.choice} does not fit this loss or command, which reads {kind.choice}. "
                f"Set data={kind.choice}, or choose a loss that reads {self.choice}."
            )
        return self

    def describe(self) -> str:
        """Empty for the built-in data."""
        return ", ".join(as_list(self.path))

    def cache_root(self) -> Path:
        if chosen := self.cache_dir or os.environ.get("HARNESS_CACHE"):
            return Path(chosen).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep"

    def check_paths(self) -> None:
        """Refuse a mistyped path before anything slow starts."""
        for key, paths in (("data.path", self.path), ("data.eval_path", self.eval_path)):
            for path in as_list(paths):
                self.check_path(key, path)

    def check_path(self, key: str, path: str) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Fields:
    text: str | None = None
    messages: str | None = None
    system: str | None = None
    prompt: str | None = None
    context: str | None = None
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    tools: str | None = None
    input_ids: str | None = None
    labels: str | None = None
    loss_mask: str | None = None

    def __post_init__(self) -> None:
        if not any(self.named().keys() <= together for together in _FIELDS_BY_FORMAT):
            keys = " and ".join(f"data.fields.{role}" for role in self.named())
            raise UserError(f"{keys} belong to different record formats. Set those of one format only.")

    def named(self) -> dict[str, str]:
        return {role: name for role, name in dataclasses.asdict(self).items() if name is not None}


@dataclass(frozen=True)
class SourceConfig:
    """A set under `data.eval_sets`. A key that is left out takes the value of the same key under `data`."""

    path: Paths
    format: RecordFormat | None = None
    fields: Fields | None = None
    file_type: FileType | None = None
    encoding: str | None = None
    use_template: bool | None = None

    shorthand: ClassVar[str] = "path"  # NAME=FILE means NAME.path=FILE

    def __post_init__(self) -> None:
        _check_encoding(self.encoding)


@dataclass(frozen=True)
class MixedSourceConfig(SourceConfig):
    """A source under `data.mix`."""

    weight: Annotated[float, Interval(ge=0, le=1000)] = 1.0  # how often an epoch shows it
    limit: PositiveInt | None = None


@register("text")
@dataclass(frozen=True)
class TextConfig(DataConfig):
    builtin: Literal["auto", "passages", "instructions", "preferences"]
    max_length: Annotated[int, Interval(ge=2)]
    overlong: Literal["split", "truncate", "drop", "refuse"]
    use_template: bool
    template_args: dict[str, Any]
    file_type: FileType
    fields: Fields
    workers: PositiveInt | None
    _: KW_ONLY
    mix: dict[str, MixedSourceConfig] = field(default_factory=dict)
    eval_sets: dict[str, SourceConfig] = field(default_factory=dict)
    format: RecordFormat = "auto"
    ignore_fields: list[str] | None = None  # None also lets records with pictures or sound pass
    rewritten_turns: Literal["skip", "split"] = "split"
    template_date: str | None = None

    choice = "text"

    def __post_init__(self) -> None:
        about_files = [f"fields.{role}" for role in self.fields.named()] + ["encoding"] * (self.encoding is not None)
        about_files += [key for key in ("file_type", "format") if getattr(self, key) != "auto"]
        if about_files and self.path is None and not self.mix:
            raise UserError(f"data.{about_files[0]} describes your own files. Set data.path too, or drop it.")
        if self.template_args and not self.use_template:
            raise UserError("data.template_args has no effect with data.use_template=false. Drop one of them.")
        if self.mix and self.path is not None:
            raise UserError(
                "data.path and data.mix are both set. Move that path into the mixture, as data.mix.NAME.path."
            )
        if self.mix and not any(source.weight for source in self.mix.values()):
            raise UserError("Every source of data.mix has weight 0, so there is nothing to train on. Raise one.")
        for key, names in (("mix", self.mix), ("eval_sets", self.eval_sets)):
            if odd := [name for name in names if not re.fullmatch(r"[A-Za-z_][\w-]*", str(name))]:
                raise UserError(f"data.{key}.{odd[0]} becomes part of a metric's name. Use a word, such as set_1.")
        try:
            date.fromisoformat(self.template_date or "2000-01-01")
        except ValueError:
            raise UserError(f"data.template_date={self.template_date} is not a date. Write it as 2025-01-31.") from None
        super().__post_init__()

    def describe(self) -> str:
        return super().describe() or ", ".join(f"{name} x {source.weight:g}" for name, source in self.mix.items())

    def of_source(self, source: SourceConfig) -> "TextConfig":
        """The settings with which one source of a mixture, or one evaluation set, is read."""
        own = {key: value for key, value in vars(source).items() if value is not None and key != "weight"}
        if not isinstance(source, MixedSourceConfig):
            own["limit"] = None
        if source.use_template is False:
            own["template_args"] = {}
        return dataclasses.replace(self, mix={}, eval_sets={}, **own)

    def check_paths(self) -> None:
        super().check_paths()
        for key, sources in (("mix", self.mix), ("eval_sets", self.eval_sets)):
            for name, source in sources.items():
                for path in as_list(source.path):
                    self.of_source(source).check_path(f"data.{key}.{name}.path", path)

    def check_path(self, key: str, path: str) -> None:
        if path.startswith(HUB_PREFIX):
            HubName.parse(key, path)
        else:
            find_files(key, path, any_suffix=self.file_type != "auto")


def _check_encoding(encoding: str | None) -> None:
    if encoding is not None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise UserError(
                f"data.encoding={encoding} is not a text encoding. Try utf-8, cp1252 or shift_jis."
            ) from None
