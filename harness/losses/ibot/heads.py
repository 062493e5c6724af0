"""The heads, and the file in which an export keeps them for distillation."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from harness.errors import UserError
from harness.io.files import check_version
from harness.losses.ibot.hyperparameters import HeadConfig
from harness.losses.ibot.terms import FactoredLogits
from harness.models.safetensors_files import HEADS_FILE
from harness.models.source import ModelSource

_VERSION = 1


class Head(nn.Module):
    """An MLP, L2 normalisation, then the prototypes: weight-normalised as in DINOv2, or plain as in DINOv3."""

    def __init__(self, width: int, hidden: int, bottleneck: int, prototypes: int, *, weight_norm: bool) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, hidden)
        self.fc3 = nn.Linear(hidden, bottleneck)
        for linear in (self.fc1, self.fc2, self.fc3):
            nn.init.trunc_normal_(linear.weight, std=0.02)
            nn.init.zeros_(linear.bias)
        bound, rows = 1 / math.sqrt(bottleneck), torch.empty(prototypes, bottleneck)
        self.direction = nn.Parameter(rows.uniform_(-bound, bound) if weight_norm else rows.normal_(std=0.02))
        self.gain = nn.Parameter(torch.ones(prototypes, 1)) if weight_norm else None

    def forward(self, tokens: Tensor) -> FactoredLogits:
        """In float32, whatever autocast does to the MLP."""
        features = self.fc3(functional.gelu(self.fc2(functional.gelu(self.fc1(tokens)))))
        if self.gain is None:
            prototypes = self.direction.clone()  # FSDP frees the parameter before the loss reads it
        else:
            prototypes = self.direction * (self.gain / torch.linalg.vector_norm(self.direction, dim=1, keepdim=True))
        return FactoredLogits(functional.normalize(features.float(), dim=1, eps=1e-12), prototypes)


class Projection(nn.Module):
    """A linear map to a frozen teacher's features, which take the place of logits."""

    def __init__(self, width: int, teacher_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(teacher_width, width).normal_(std=0.02))

    def forward(self, tokens: Tensor) -> FactoredLogits:
        return FactoredLogits(tokens.clone(), self.weight.clone())


class UnitFeatures(nn.Module):
    """For a teacher that has no head, and so no prototypes."""

    def forward(self, tokens: Tensor) -> FactoredLogits:
        return FactoredLogits(functional.normalize(tokens.float(), dim=1), tokens.new_empty(0, tokens.shape[1]))


class Heads(NamedTuple):
    cls: nn.Module  # gives `FactoredLogits`
    patch: nn.Module | None  # None if patches share that of CLS

    @staticmethod
    def of(width: int, config: HeadConfig) -> "Heads":
        cls = Head(width, config.hidden, config.bottleneck, config.prototypes, weight_norm=config.weight_norm)
        sizes = config.patch_hidden or config.hidden, config.patch_bottleneck or config.bottleneck
        if not config.separate:
            return Heads(cls, None)
        return Heads(cls, Head(width, *sizes, config.counts["patch"], weight_norm=config.weight_norm))


def save_heads(weights: Mapping[str, Tensor], folder: Path) -> None:
    (folder / HEADS_FILE).parent.mkdir()
    save_file(
        {name: weight.contiguous() for name, weight in weights.items()}, folder / HEADS_FILE, {"version": str(_VERSION)}
    )


def stored_heads(source: ModelSource) -> tuple[Path, HeadConfig]:
    """Their file and their sizes. No weight is read."""
    if not (path := source.optional_file(HEADS_FILE)):
        raise UserError(
            f"{source.setting} has no {HEADS_FILE}, as published weights have none. Set loss.distill.match=features, "
            "or first train heads for it with experiment=dinov2_continue loss.backbone_lr_scale=0."
        )
    with source.reporting_load_errors(), safe_open(path, "pt") as file:
        version = int(file.metadata().get("version", 1))  # a change of dtype drops it
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    check_version({"version": version}, _VERSION, str(path))
    (prototypes, bottleneck), (hidden, _) = shapes["cls_head.direction"], shapes["cls_head.fc2.weight"]
    patch_prototypes, patch_bottleneck = shapes.get("patch_head.direction", (None, None))
    return path, HeadConfig(
        prototypes,
        hidden,
        bottleneck,
        separate=patch_prototypes is not None,
        patch_bottleneck=patch_bottleneck,
        patch_hidden=shapes.get("patch_head.fc2.weight", [None])[0],
        patch_prototypes=patch_prototypes,
        weight_norm="cls_head.gain" in shapes,
    )
