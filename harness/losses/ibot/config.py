"""The config class of `loss=ibot`."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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


@register("ibot")
@dataclass(frozen=True)
class IbotConfig(IbotHyperparameters, LossConfig):
    quality = Quality("eval/knn_accuracy", higher_is_better=True)
    demo_keys = ("train.steps", "optim.lr", "loss.head.prototypes")
    may_change_on_resume = ("chunk_size", "activation_checkpointing")
    dashboard_title = "iBOT"
    panels = (
        Panel("k-NN accuracy", "eval/knn_accuracy"),
        Panel("Linear probe", "eval/linear_accuracy"),
        Panel("Effective rank", "eval/effective_rank"),
        Panel("Entropy of the targets", r"eval/(cls|patch)_entropy", "lines"),
    )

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
        from harness.models.structure import count_parameters
        from harness.models.vision import Backbone, vit_config

        with torch.device("meta"):
            count = count_parameters(Network(Backbone(Dinov2Model(vit_config(source))), self.head))
        return Sizes(trained=count, averaged=count)

    def build_collator(self, collator: CollatorConfig, source: ModelSource) -> MultiCropCollator:
        if not isinstance(collator, MultiCropConfig):
            raise UserError(f"loss={self.name} trains on crops of images. Set collator=multicrop.")
        from harness.data.images.multicrop import MultiCropCollator
        from harness.models.vision import model_input

        return MultiCropCollator(collator, collator.geometry(model_input(source)))

    def load_data(self, data: DataConfig, source: ModelSource) -> ImageSplits:
        from harness.data.images.load import load_image_data
        from harness.models.vision import vit_config

        if keys := source.settings.text_keys:
            raise UserError(f"{keys[0]} applies to text, and loss={self.name} reads images. Drop it.")
        return load_image_data(data.as_kind(ImageConfig), vit_config(source).num_channels)

    def next_commands(self, run: str) -> dict[str, str]:
        return {"Use it": f"transformers.AutoModel.from_pretrained, and AutoImageProcessor, on {run}/export"}

    def build(self, context: BuildContext) -> AnyLoss:
        from transformers.initialization import no_init_weights

        from harness.data.images.dataset import ImageSplits
        from harness.data.images.multicrop import MultiCropCollator
        from harness.distributed.device import is_simulated
        from harness.losses.ibot.evaluation import Evaluation
        from harness.losses.ibot.loss import IbotLoss
        from harness.losses.ibot.network import Network
        from harness.models.meta_init import build_sharded
        from harness.models.vision import Backbone, load_vit

        loader = context.training.loader
        collator: Any = loader.collator
        assert isinstance(collator, MultiCropCollator)
        assert isinstance(context.splits, ImageSplits)
        if loader.config.batch_size is None:
            raise UserError(f"loss={self.name} counts its steps in images. Use loader=examples and loader.batch_size.")
        if self.koleo_weight and min(loader.config.batch_size, len(context.splits.train)) < 2:
            raise UserError(
                "KoLeo needs two images in a step. Raise loader.batch_size or add images, or set loss.koleo_weight=0."
            )
        with no_init_weights() if is_simulated() else nullcontext():  # `trunc_normal_` reads what it has drawn
            student, own_rows = build_sharded(
                lambda: Network(Backbone(load_vit(context.source)), self.head), context.shard
            )
        evaluation = Evaluation(self, context.splits, collator, loader.config)
        return IbotLoss(self, student, evaluation, context.source, own_rows)
