"""Settings of `loss=ibot`. Their defaults are in conf/loss/ibot.yaml."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from harness.data.images.config import ImageConfig
from harness.data.images.crop_config import MultiCropConfig, Part
from harness.engine.optim_config import check_length
from harness.errors import UserError
from harness.losses.config import LossConfig, Quality, Sizes, Workshop
from harness.schema import Count, Fraction, NonNegative, Positive, PositiveInt, Share

if TYPE_CHECKING:
    from harness.data.config import DataConfig
    from harness.data.images.dataset import ImageSplits
    from harness.data.images.multicrop import MultiCropCollator
    from harness.data.loader_config import CollatorConfig
    from harness.engine.loss import AnyLoss
    from harness.models.source import ModelSource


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
    momentum: Share
    final_momentum: Share
    temperature: Positive
    final_temperature: Positive
    temperature_warmup: NonNegative


@dataclass(frozen=True)
class ProbeConfig:
    steps: Count
    batch_size: PositiveInt
    views: Count


@dataclass(frozen=True)
class IbotConfig(LossConfig):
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
    layer_decay: Part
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

    quality = Quality("eval/knn_accuracy", higher_is_better=True)
    demo_keys = ("train.steps", "optim.lr", "loss.head.prototypes")

    def __post_init__(self) -> None:
        if not (self.dino_weight or self.ibot_weight or self.koleo_weight):
            raise UserError("loss.dino_weight, ibot_weight and koleo_weight are all 0. Raise one of them.")
        if not self.knn_neighbours:
            raise UserError("loss.knn_neighbours is empty. Give at least one k, as in 'loss.knn_neighbours=[20]'.")
        check_length("loss.freeze_last_layer", self.freeze_last_layer)
        check_length("loss.freeze_backbone", self.freeze_backbone)
        check_length("loss.teacher.temperature_warmup", self.teacher.temperature_warmup)

    def idle_keys(self) -> dict[str, str]:
        idle = {"loss.sinkhorn_iterations": "the targets are centred. Set loss.targets=sinkhorn"}
        if self.targets == "sinkhorn":
            idle = {"loss.centre_momentum": "the targets are Sinkhorn's. Set loss.targets=centering"}
        if not self.probe.steps:
            idle |= dict.fromkeys(("loss.probe.views", "loss.probe.batch_size"), "loss.probe.steps is 0. Raise it")
        return idle

    def sizes(self, source: ModelSource) -> Sizes:
        import torch
        from transformers import Dinov2Model

        from harness.losses.ibot.network import Network
        from harness.models.backbone import Backbone
        from harness.models.hollow import count_parameters
        from harness.models.vision import vit_config

        with torch.device("meta"):
            count = count_parameters(Network(Backbone(Dinov2Model(vit_config(source))), self.head))
        return Sizes(trained=count, averaged=count)

    def build_collator(self, collator: CollatorConfig, source: ModelSource) -> MultiCropCollator:
        if not isinstance(collator, MultiCropConfig):
            raise UserError(f"loss={self.name} learns from crops of images. Set collator=multicrop.")
        from harness.data.images.multicrop import MultiCropCollator
        from harness.models.vision import model_input

        return MultiCropCollator(collator, collator.geometry(model_input(source)))

    def load_data(self, data: DataConfig, source: ModelSource) -> ImageSplits:
        from harness.data.images.load import load_image_data
        from harness.models.vision import vit_config

        return load_image_data(data.as_kind(ImageConfig), vit_config(source).num_channels)

    def next_commands(self, run: str) -> dict[str, str]:
        return {"Use it": f"transformers.AutoModel.from_pretrained, and AutoImageProcessor, on {run}/export"}

    def build(self, workshop: Workshop) -> AnyLoss:
        from harness.data.images.dataset import ImageSplits
        from harness.data.images.multicrop import MultiCropCollator
        from harness.losses.ibot.evaluation import Evaluation
        from harness.losses.ibot.loss import IbotLoss
        from harness.losses.ibot.network import Network
        from harness.models.backbone import Backbone
        from harness.models.vision import load_vit

        loader = workshop.training.loader
        collator: Any = loader.collator
        assert isinstance(collator, MultiCropCollator)
        assert isinstance(workshop.splits, ImageSplits)
        if loader.config.batch_size is None:
            raise UserError(f"loss={self.name} counts its steps in images. Use loader=examples and loader.batch_size.")
        if self.koleo_weight and min(loader.config.batch_size, len(workshop.splits.train)) < 2:
            raise UserError(
                "KoLeo needs two images in a step. Raise loader.batch_size or add images, or set loss.koleo_weight=0."
            )
        student = Network(Backbone(load_vit(workshop.source)), self.head)
        return IbotLoss(self, student, Evaluation(self, workshop.splits, collator, loader.config))
