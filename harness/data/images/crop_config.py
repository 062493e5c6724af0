"""The config of `collator=multicrop`. Its defaults are in conf/collator/multicrop.yaml."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from annotated_types import Interval

from harness.config.fields import Count, Positive, PositiveFraction, PositiveInt, UnitInterval
from harness.config.targets import register
from harness.data.loader_config import CollatorConfig
from harness.errors import UserError

if TYPE_CHECKING:
    from harness.data.batch import Collator


_DEFAULT_SIDE, _DEFAULT_LOCAL_SHARE, _DEFAULT_EVAL_SHARE = 224, 3 / 7, 224 / 256
_SMALL_SIDE = 64  # images up to this size are evaluated without cropping
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


class ModelInput(NamedTuple):
    """The input format of a vision model."""

    patch: int
    side: int
    channels: int
    mean: list[float] | None = None
    std: list[float] | None = None


class CropGeometry(NamedTuple):
    """The settings that depend on the model, resolved. Sides are in pixels."""

    patch: int
    channels: int
    global_side: int
    local_side: int
    eval_short_side: int  # the short side is resized to this before the centre crop
    mean: list[float]
    std: list[float]

    @property
    def grid(self) -> int:
        return self.global_side // self.patch


@dataclass(frozen=True)
class Jitter:
    probability: UnitInterval
    brightness: UnitInterval
    contrast: UnitInterval
    saturation: UnitInterval
    hue: Annotated[float, Interval(ge=0, le=0.5)]


@dataclass(frozen=True)
class Masks:
    share: UnitInterval
    ratio: list[UnitInterval]
    least_block: PositiveInt
    least_aspect: PositiveFraction
    top_up: bool


@register("multicrop")
@dataclass(frozen=True)
class MultiCropConfig(CollatorConfig):
    global_size: PositiveInt | None
    global_area: list[PositiveFraction]
    local_crops: Count
    local_size: PositiveInt | None
    local_area: list[PositiveFraction]
    aspect: list[Positive]
    interpolation: Literal["bicubic", "bilinear"]
    mirror: UnitInterval
    jitter: Jitter
    greyscale: UnitInterval
    blur: list[UnitInterval]
    blur_sigma: list[Positive]
    solarize: list[UnitInterval]
    masks: Masks
    mean: list[float] | None
    std: list[Positive] | None
    eval_crop: PositiveFraction | None
    workers: PositiveInt | None
    frozen_size: PositiveInt | None = None

    def __post_init__(self) -> None:
        ranges = {key: getattr(self, key) for key in ("global_area", "local_area", "aspect", "blur_sigma")}
        for key, bounds in (ranges | {"masks.ratio": self.masks.ratio}).items():
            if len(bounds) != 2 or bounds[0] > bounds[1]:
                raise UserError(f"collator.{key}={bounds} must be two numbers, the lower first.")
        for key in ("blur", "solarize"):
            if len(getattr(self, key)) != 3:
                raise UserError(
                    f"collator.{key}={getattr(self, key)} must be three probabilities: for the first global crop, "
                    f"the second, and the local ones. 'collator.{key}=[0,0,0]' turns it off."
                )

    def build(self) -> Collator[Any]:
        raise UserError("collator=multicrop is for images. For text, use collator=packed, padded or single.")

    def geometry(self, model: ModelInput) -> CropGeometry:
        patch = model.patch
        global_side = self.global_size or max(min(model.side, _DEFAULT_SIDE) // patch, 1) * patch
        local_side = self.local_size or max(round(global_side * _DEFAULT_LOCAL_SHARE / patch), 1) * patch
        for key, side in (
            ("global_size", global_side),
            ("local_size", local_side),
            ("frozen_size", self.frozen_size or 0),
        ):
            if side % patch:
                raise UserError(
                    f"collator.{key}={side} is not a multiple of the model's patch size, {patch}, so the crops' edges "
                    f"would be cut off. Did you mean collator.{key}={max(round(side / patch), 1) * patch}?"
                )
        share = self.eval_crop or (1.0 if global_side <= _SMALL_SIDE else _DEFAULT_EVAL_SHARE)
        mean, std = normalisation(model._replace(mean=self.mean or model.mean, std=self.std or model.std))
        return CropGeometry(patch, model.channels, global_side, local_side, round(global_side / share), mean, std)


def normalisation(model: ModelInput) -> tuple[list[float], list[float]]:
    """The mean and the standard deviation of each channel: the model's own, else ImageNet's."""

    def per_channel(key: str) -> list[float]:
        values = getattr(model, key) or (_IMAGENET[key] if model.channels == 3 else [sum(_IMAGENET[key]) / 3])
        if len(values) not in (1, model.channels):
            raise UserError(
                f"collator.{key}={values} does not fit a model of {model.channels} channel(s). "
                "Give one number, or one for each channel."
            )
        return values * (model.channels // len(values))

    return per_channel("mean"), per_channel("std")
