"""Config classes for all data, and for text. Their defaults are in conf/data/."""

import dataclasses
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from annotated_types import Interval

from harness.config.fields import Fraction, PositiveInt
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


@dataclass(frozen=True)
class DataConfig:
    """Base of the classes that `data._target_` can name."""

    path: str | None
    eval_path: str | None
    eval_fraction: Fraction
    eval_max_examples: PositiveInt | None
    skip_broken: bool
    encoding: str | None
    cache_dir: str | None

    choice: ClassVar[str]  # its name in the config group `data`

    def __post_init__(self) -> None:
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), self.encoding)
            except LookupError:
                raise UserError(
                    f"data.encoding={self.encoding} is not a text encoding. Try utf-8, cp1252 or shift_jis."
                ) from None

    def as_kind(self, kind: type[Kind]) -> Kind:
        if not isinstance(self, kind):
            raise UserError(
                f"data={self.choice} does not fit this loss or command, which reads {kind.choice}. "
                f"Set data={kind.choice}, or choose a loss that reads {self.choice}."
            )
        return self

    def cache_root(self) -> Path:
        if chosen := self.cache_dir or os.environ.get("HARNESS_CACHE"):
            return Path(chosen).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep"

    def check_paths(self) -> None:
        """Refuse a mistyped path before anything slow starts."""
        for key, path in (("data.path", self.path), ("data.eval_path", self.eval_path)):
            if path is not None:
                self.check_path(key, path)

    def check_path(self, key: str, path: str) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Fields:
    text: str | None
    messages: str | None
    system: str | None
    prompt: str | None
    context: str | None
    completion: str | None
    chosen: str | None
    rejected: str | None
    tools: str | None
    input_ids: str | None
    labels: str | None
    loss_mask: str | None

    def __post_init__(self) -> None:
        if not any(self.named().keys() <= together for together in _FIELDS_BY_FORMAT):
            keys = " and ".join(f"data.fields.{role}" for role in self.named())
            raise UserError(f"{keys} belong to different record formats. Set those of one format only.")

    def named(self) -> dict[str, str]:
        return {role: name for role, name in dataclasses.asdict(self).items() if name is not None}


@register("text")
@dataclass(frozen=True)
class TextConfig(DataConfig):
    builtin: Literal["auto", "passages", "instructions", "preferences"]
    max_length: Annotated[int, Interval(ge=2)]
    overlong: Literal["split", "truncate", "drop", "refuse"]
    use_template: bool
    template_args: dict[str, Any]
    file_type: Literal["auto", "json", "csv", "text", "parquet", "arrow"]
    fields: Fields
    workers: PositiveInt | None

    choice = "text"

    def __post_init__(self) -> None:
        about_files = [f"fields.{role}" for role in self.fields.named()]
        about_files += ["encoding"] * (self.encoding is not None) + ["file_type"] * (self.file_type != "auto")
        if about_files and self.path is None:
            raise UserError(f"data.{about_files[0]} describes your own files. Set data.path too, or drop it.")
        if self.template_args and not self.use_template:
            raise UserError("data.template_args has no effect with data.use_template=false. Drop one of them.")
        super().__post_init__()

    def check_path(self, key: str, path: str) -> None:
        if path.startswith(HUB_PREFIX):
            HubName.parse(key, path)
        else:
            find_files(key, path, any_suffix=self.file_type != "auto")
