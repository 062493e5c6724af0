"""The keys of `loss=ibot`, as the loss reads them. Their defaults are in conf/loss/ibot.yaml."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge

from harness.config.fields import Count, Fraction, NonNegative, Positive, PositiveFraction, PositiveInt, UnitInterval
from harness.engine.config import check_length
from harness.errors import UserError


@dataclass(frozen=True)
class HeadConfig:
    prototypes: PositiveInt
    hidden: PositiveInt
    bottleneck: PositiveInt
    separate: bool
    patch_bottleneck: PositiveInt | None
    patch_hidden: PositiveInt | None = None
    patch_prototypes: PositiveInt | None = None
    weight_norm: bool = True

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if key.endswith("prototypes") and value == 1:
                raise UserError(f"loss.head.{key}=1 leaves nothing to predict. Set it to 2 or more.")
            if key.startswith("patch_") and value and not self.separate:
                raise UserError(f"loss.head.{key} sizes a second head. Set loss.head.separate=true, or drop it.")

    @property
    def counts(self) -> dict[str, int]:
        """Of the prototypes."""
        return {"cls": self.prototypes, "patch": self.patch_prototypes or self.prototypes}


@dataclass(frozen=True)
class TeacherConfig:
    momentum: UnitInterval
    final_momentum: UnitInterval
    temperature: Positive
    final_temperature: Positive
    temperature_warmup: NonNegative


@dataclass(frozen=True)
class ProbeConfig:
    steps: Count
    batch_size: PositiveInt
    views: Count


@dataclass(frozen=True)
class RopeConfig:
    shift: NonNegative | None = None
    jitter: Annotated[float, Ge(1)] | None = None
    rescale: Annotated[float, Ge(1)] | None = None

    def ranges(self, model: Any) -> tuple[float, float, float]:
        """What is unset comes from the model's config."""
        shift = model.pos_embed_shift if self.shift is None else self.shift
        return shift or 0, self.jitter or model.pos_embed_jitter or 1, self.rescale or model.pos_embed_rescale or 1


@dataclass(frozen=True)
class GramConfig:
    weight: NonNegative = 0.0
    start: Count = 0
    ramp: Count = 0
    local_weight: Positive = 0.5
    model: str | None = None
    snapshot: Count | None = None
    refresh_every: Count = 0
    refreshes: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.snapshot is not None and self.model:
            raise UserError("loss.gram.snapshot and loss.gram.model both name the Gram teacher. Set one to null.")
        if (self.snapshot or 0) > self.start:
            raise UserError(
                f"loss.gram.snapshot={self.snapshot} is later than loss.gram.start={self.start}, where the Gram "
                "teacher is first needed. Lower it."
            )

    @property
    def is_on(self) -> bool:
        return self.weight > 0

    @property
    def copies(self) -> bool:
        """Whether its teacher is ever a copy of the averaged one."""
        return self.is_on and (not self.model or self.refresh_every > 0)

    def has_begun(self, step: int) -> bool:
        return self.is_on and step > self.start

    def copies_after(self, step: int) -> bool:
        if not self.model and step == (self.start if self.snapshot is None else self.snapshot):
            return True
        if not self.refresh_every:
            return False
        refresh, rest = divmod(step - self.start, self.refresh_every)
        return not rest and 1 <= refresh <= (self.refreshes or refresh)


@dataclass(frozen=True)
class DistillConfig:
    teacher: str | None = None
    match: Literal["features", "heads"] = "features"


@dataclass(frozen=True)
class IbotHyperparameters:
    dino_weight: NonNegative
    ibot_weight: NonNegative
    koleo_weight: NonNegative
    head: HeadConfig
    teacher: TeacherConfig
    student_temperature: Positive
    targets: Literal["sinkhorn", "centering"]
    sinkhorn_iterations: PositiveInt
    centre_momentum: Fraction
    stochastic_depth: Fraction
    layer_decay: PositiveFraction
    patch_embedding_lr_scale: NonNegative
    backbone_lr_scale: NonNegative
    freeze_last_layer: NonNegative
    freeze_backbone: NonNegative
    activation_checkpointing: bool
    chunk_size: PositiveInt | None
    knn_neighbours: list[PositiveInt]
    knn_temperature: Positive
    monitor_images: PositiveInt
    probe: ProbeConfig
    _: KW_ONLY
    koleo_group_size: Annotated[int, Ge(2)] | None = None
    rope: RopeConfig = RopeConfig()
    gram: GramConfig = GramConfig()
    distill: DistillConfig = DistillConfig()

    @property
    def matches_features(self) -> bool:
        return bool(self.distill.teacher) and self.distill.match == "features"

    def __post_init__(self) -> None:
        if not (self.dino_weight or self.ibot_weight or self.koleo_weight or self.gram.weight):
            raise UserError("loss.dino_weight, ibot_weight and koleo_weight are all 0. Raise one of them.")
        if not self.knn_neighbours:
            raise UserError("loss.knn_neighbours is empty. Give at least one k, as in 'loss.knn_neighbours=[20]'.")
        check_length("loss.freeze_last_layer", self.freeze_last_layer)
        check_length("loss.freeze_backbone", self.freeze_backbone)
        check_length("loss.teacher.temperature_warmup", self.teacher.temperature_warmup)
