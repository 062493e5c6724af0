"""The config class of `loss=ibot`."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.config.targets import register
from harness.data.images.config import ImageConfig
from harness.data.images.crop_config import MultiCropConfig
from harness.errors import UserError
from harness.losses.config import BuildContext, LossConfig, Panel, Quality, Sizes
from harness.losses.ibot.hyperparameters import IbotHyperparameters

if TYPE_CHECKING:
    from harness.data.config import DataConfig
    from harness.data.images.dataset import ImageSplits
    from harness.data.images.multicrop import MultiCropCollator
    from harness.data.loader_config import CollatorConfig
    from harness.engine.loss import AnyLoss
    from harness.models.source import ModelSource

log = logging.getLogger(__name__)


@register("ibot")
@dataclass(frozen=True)
class IbotConfig(IbotHyperparameters, LossConfig):
    quality = Quality("eval/knn_accuracy", higher_is_better=True)
    demo_keys = ("train.steps", "optim.lr", "loss.head.prototypes")
    path_keys = ("distill.teacher", "gram.model")
    may_change_on_resume = ("chunk_size", "activation_checkpointing", *path_keys)
    dashboard_title = "iBOT"
    panels = (
        Panel("k-NN accuracy", "eval/knn_accuracy"),
        Panel("Linear probe", "eval/linear_accuracy"),
        Panel("Effective rank", "eval/effective_rank"),
        Panel("Locality of the patch features", "eval/patch_locality"),
        Panel("Entropy of the targets", r"eval/(cls|patch)_entropy", "lines"),
    )

    def idle_keys(self) -> dict[str, str]:
        idle = {"loss.sinkhorn_iterations": "the targets are centred. Set loss.targets=sinkhorn"}
        if self.targets == "sinkhorn":
            idle = {"loss.centre_momentum": "the targets are Sinkhorn's. Set loss.targets=centering"}
        if not self.probe.steps:
            idle |= dict.fromkeys(("loss.probe.views", "loss.probe.batch_size"), "loss.probe.steps is 0. Raise it")
        if not self.koleo_weight:
            idle["loss.koleo_group_size"] = "loss.koleo_weight is 0. Raise it"
        if not self.gram.refresh_every:
            idle["loss.gram.refreshes"] = "loss.gram.refresh_every is 0. Raise it"
        if not self.gram.is_on:
            keys = [f"loss.gram.{key}" for key in vars(self.gram) if key != "weight"]
            idle |= dict.fromkeys(keys, "loss.gram.weight is 0. Raise it")
        if not self.distill.teacher:
            idle["loss.distill.match"] = "there is no teacher to distil. Set loss.distill.teacher"
        if not (self.gram.is_on or self.distill.teacher):
            idle["collator.frozen_size"] = (
                "no frozen teacher reads such crops. Set loss.gram.weight or loss.distill.teacher"
            )
        if self.matches_features:
            keys = ["head.", "targets", "sinkhorn_iterations", "centre_momentum", "student_temperature", "chunk_size"]
            keys += ["teacher.temperature", "teacher.final_temperature", "freeze_last_layer"]
            reason = "features are matched, without heads. Set loss.distill.match=heads"
            idle |= dict.fromkeys((f"loss.{key}" for key in keys), reason)
        return idle

    def sizes(self, source: ModelSource) -> Sizes:
        from harness.losses.ibot.build import Networks

        return Networks.find(self, source).sizes()

    def build_collator(self, collator: CollatorConfig, source: ModelSource) -> MultiCropCollator:
        if not isinstance(collator, MultiCropConfig):
            raise UserError(f"loss={self.name} trains on crops of images. Set collator=multicrop.")
        from harness.data.images.multicrop import MultiCropCollator
        from harness.losses.ibot.build import Networks
        from harness.models.vision.files import model_input

        geometry = collator.geometry(model_input(source))
        Networks.find(self, source).check(geometry)
        frozen_after = 0 if self.distill.teacher else self.gram.start if self.gram.is_on else None
        return MultiCropCollator(collator, geometry, frozen_after=frozen_after)

    def load_data(self, data: DataConfig, source: ModelSource) -> ImageSplits:
        from harness.data.images.load import load_image_data
        from harness.models.vision.files import vit_config

        if keys := source.settings.text_keys:
            raise UserError(f"{keys[0]} applies to text, and loss={self.name} reads images. Drop it.")
        return load_image_data(data.as_kind(ImageConfig), vit_config(source).num_channels)

    def next_commands(self, run: str) -> dict[str, str]:
        return {
            "Use it": f"transformers.AutoModel.from_pretrained, and AutoImageProcessor, on {run}/export",
            "Features": f"harness embed {run} --output features.npz",
        }

    def build(self, context: BuildContext) -> AnyLoss:
        from harness.losses.ibot.build import Networks

        if (batch_size := context.training.loader.config.batch_size) is None:
            raise UserError(f"loss={self.name} counts its steps in images. Use loader=examples and loader.batch_size.")
        if self.koleo_weight and min(batch_size, len(context.splits.train)) < 2:
            raise UserError(
                "KoLeo needs two images in a step. Raise loader.batch_size or add images, or set loss.koleo_weight=0."
            )
        if self.gram.is_on and self.gram.start >= context.steps and context.world.is_main:
            log.warning("The run ends before Gram anchoring begins, after loss.gram.start=%d.", self.gram.start)
        return Networks.find(self, context.source).build(context)
