"""The keys of `loss=ibot`, as the loss reads them. Their defaults are in conf/loss/ibot.yaml."""

from dataclasses import dataclass
from typing import Literal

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

    def __post_init__(self) -> None:
        if self.prototypes < 2:
            raise UserError("loss.head.prototypes=1 leaves nothing to predict. Set it to 2 or more.")
        if self.patch_bottleneck and not self.separate:
            raise UserError("loss.head.patch_bottleneck sizes a second head. Set loss.head.separate=true, or drop it.")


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

    def __post_init__(self) -> None:
        if not (self.dino_weight or self.ibot_weight or self.koleo_weight):
            raise UserError("loss.dino_weight, ibot_weight and koleo_weight are all 0. Raise one of them.")
        if not self.knn_neighbours:
            raise UserError("loss.knn_neighbours is empty. Give at least one k, as in 'loss.knn_neighbours=[20]'.")
        check_length("loss.freeze_last_layer", self.freeze_last_layer)
        check_length("loss.freeze_backbone", self.freeze_backbone)
        check_length("loss.teacher.temperature_warmup", self.teacher.temperature_warmup)
