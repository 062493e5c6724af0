"""Builds the networks of `loss=ibot`, under FSDP without any rank holding a whole one."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from harness.data.images.crop_config import CropGeometry
from harness.data.images.dataset import ImageSplits
from harness.data.images.multicrop import MultiCropCollator
from harness.distributed.device import is_simulated
from harness.errors import UserError
from harness.losses.config import BuildContext, Sizes
from harness.losses.ibot import frozen
from harness.losses.ibot.evaluation import Evaluation
from harness.losses.ibot.feature_matching import FeatureMatchingLoss
from harness.losses.ibot.gram import GramAnchor
from harness.losses.ibot.heads import Heads, Projection
from harness.losses.ibot.hyperparameters import IbotHyperparameters
from harness.losses.ibot.loss import IbotLoss
from harness.losses.ibot.network import Network, frozen_copy
from harness.models.meta_init import build_sharded
from harness.models.source import ModelSource
from harness.models.structure import count_parameters
from harness.models.vision.backbone import Backbone, has_rope
from harness.models.vision.files import load_vit, meta_vit, vit_config
from harness.models.vision.frozen import FrozenVit

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Networks:
    """Where a run's networks come from. No weight is read before `build`."""

    config: IbotHyperparameters
    student: ModelSource
    distilled: ModelSource | None
    anchor: ModelSource | None

    @classmethod
    def find(cls, config: IbotHyperparameters, student: ModelSource) -> Self:
        names = {
            "loss.distill.teacher": config.distill.teacher,
            "loss.gram.model": config.gram.is_on and config.gram.model,
        }
        distilled, anchor = (frozen.teacher_source(student, name, key) if name else None for key, name in names.items())
        return cls(config, student, distilled, anchor)

    def check(self, geometry: CropGeometry) -> None:
        config = self.config
        given = [key for key, value in vars(config.rope).items() if value is not None]
        if given and not has_rope(vit_config(self.student)):
            raise UserError(f"loss.rope.{given[0]} needs a model with RoPE. Drop it, or set model.vit.rope=true.")
        if self.distilled and not config.matches_features:
            frozen.check_heads(self.distilled, config.head)
        if self.anchor and config.gram.refresh_every:
            frozen.check_refreshable(self.anchor, self.student, geometry)

    def sizes(self) -> Sizes:
        def of_backbone(source: ModelSource | None) -> int:
            return count_parameters(meta_vit(vit_config(source))) if source else 0

        with torch.device("meta"):
            trained = count_parameters(self._with_heads(Backbone(meta_vit(vit_config(self.student)))))
        copied = of_backbone(self.student) if self.config.gram.copies else 0
        fixed = of_backbone(self.distilled) + (0 if copied else of_backbone(self.anchor))
        return Sizes(trained=trained, averaged=trained + copied, base=fixed)

    def build(self, context: BuildContext) -> IbotLoss:
        config, loader, own_rows = self.config, context.training.loader, dict[str, Tensor]()
        collator = loader.collator
        assert isinstance(collator, MultiCropCollator)
        assert isinstance(context.splits, ImageSplits)
        geometry = collator.geometry

        def built(make: Callable[[], M], *names: str) -> M:
            """`names` are those under which the loss holds it, or a copy of it."""
            with no_init_weights() if is_simulated() else nullcontext():  # `trunc_normal_` reads what it has drawn
                module, rows = build_sharded(make, context.shard)
            own_rows.update({f"{prefix}.{name}": part for prefix in names for name, part in rows.items()})
            return module

        student = built(
            lambda: self._with_heads(Backbone(load_vit(self.student))), "student", "teacher", "gram.teacher"
        )
        teacher = None
        if distilled := self.distilled:
            load = frozen.load_without_heads if config.matches_features else frozen.load_with_heads
            teacher = built(lambda: load(distilled, geometry), "frozen_teacher").requires_grad_(False)
            frozen.leave_out_of_checkpoints(teacher)
        gram = None
        if anchor := self.anchor:
            vit = built(lambda: frozen.load_frozen(anchor, geometry), "gram.teacher").requires_grad_(False)
            gram = GramAnchor(config.gram, vit)
            if not config.gram.copies:
                frozen.leave_out_of_checkpoints(gram)
        elif config.gram.is_on:
            gram = GramAnchor(
                config.gram, FrozenVit(frozen_copy(student.backbone), geometry.mean, geometry.std, geometry)
            )
        evaluation = Evaluation(config, context.splits, collator, loader.config)
        kind = FeatureMatchingLoss if config.matches_features else IbotLoss
        return kind(config, student, evaluation, self.student, own_rows, teacher, gram)

    def _with_heads(self, backbone: Backbone) -> Network[Backbone]:
        if self.distilled and self.config.matches_features:
            widths = backbone.width, vit_config(self.distilled).hidden_size
            return Network(backbone, Heads(Projection(*widths), Projection(*widths)))
        return Network(backbone, Heads.of(backbone.width, self.config.head))
