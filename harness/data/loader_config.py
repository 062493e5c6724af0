"""Config classes of the loader and the text collators."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from harness.config.fields import Count, PositiveInt
from harness.config.targets import register
from harness.errors import UserError

if TYPE_CHECKING:
    from harness.data.batch import Collator


@dataclass(frozen=True)
class LoaderConfig:
    unit: Literal["examples", "tokens"]
    batch_size: PositiveInt | None
    tokens: PositiveInt | None
    micro_batch_size: PositiveInt | None
    shuffle: bool
    prefetch: Count

    def __post_init__(self) -> None:
        used, unused = ("batch_size", "tokens") if self.unit == "examples" else ("tokens", "batch_size")
        if getattr(self, unused) is not None:
            other = "tokens" if self.unit == "examples" else "examples"
            raise UserError(
                f"loader.{unused} has no effect with loader={self.unit}. "
                f"Set loader.{unused}=null and loader.{used}, or use loader={other}."
            )
        if getattr(self, used) is None:
            raise UserError(f"loader={self.unit} needs a step size. Set loader.{used}.")


@dataclass(frozen=True)
class CollatorConfig:
    """Base of the classes that `collator._target_` can name."""

    def build(self) -> Collator[Any]:
        raise NotImplementedError


@register("single")
@dataclass(frozen=True)
class SingleConfig(CollatorConfig):
    def build(self) -> Collator[Any]:
        from harness.data.collators import SingleCollator

        return SingleCollator()


@register("padded")
@dataclass(frozen=True)
class PaddedConfig(CollatorConfig):
    max_tokens: PositiveInt

    def build(self) -> Collator[Any]:
        from harness.data.collators import PaddedCollator

        return PaddedCollator(self.max_tokens)


@register("packed")
@dataclass(frozen=True)
class PackedConfig(CollatorConfig):
    max_tokens: PositiveInt
    fixed_length: bool

    def build(self) -> Collator[Any]:
        from harness.data.collators import PackedCollator

        return PackedCollator(self.max_tokens, self.fixed_length)
