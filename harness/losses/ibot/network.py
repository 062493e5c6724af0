"""A backbone with its heads. Student and teacher are both a `Network`."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from harness.data.images.multicrop import CropBatch
from harness.distributed.parallel import forward_method
from harness.losses.ibot.hyperparameters import HeadConfig
from harness.losses.ibot.terms import FactoredLogits
from harness.models.vision import Backbone, KeptRows, kept_rows


class DropPath(NamedTuple):
    """The draws of stochastic depth."""

    kept: NDArray[np.bool_]  # [blocks, 2, crops]: whether a crop runs a residual branch
    scale: float  # 1 / keep probability


@dataclass(frozen=True)
class Views:
    """A network's input crops, and which output tokens to keep. Built on the host, to avoid host syncs."""

    crops: tuple[Tensor, ...]  # one stack for each size, crop by crop: all first global crops, then all second ones
    masks: Tensor | None
    kept: list[KeptRows] | None  # stochastic depth
    wanted: Tensor  # indices of each crop's CLS token, then of the masked patches
    cls_rows: int

    @classmethod
    def of(
        cls, batch: CropBatch, patch: int, *, masked: bool, local: bool, patches: bool, drop: DropPath | None = None
    ) -> Self:
        stacks = [batch.global_crops, *[batch.local_crops] * (local and len(batch.local_crops) > 0)]
        crops, masks = tuple(stack.flatten(0, 1) for stack in stacks), batch.masks.flatten(0, 1)
        shapes = tuple((len(stack), 1 + (stack.shape[-1] // patch) ** 2) for stack in crops)
        lengths = np.concatenate([np.full(*shape) for shape in shapes])
        wanted = starts = lengths.cumsum() - lengths
        if patches:
            crop, patch_index = masks.numpy().nonzero()
            wanted = np.concatenate([starts, starts[crop] + 1 + patch_index])
        if not len(batch.loaded):  # run one blank crop with no outputs, so that every weight gets a zero gradient
            crops, masks = (crops[0].new_zeros(1, *crops[0].shape[1:]),), masks.new_zeros(1, masks.shape[1])
        kept = kept_rows(drop.kept[..., : len(starts)], drop.scale, shapes, wanted) if drop else None
        return cls(crops, masks if masked else None, kept, torch.from_numpy(wanted), len(starts))


class NetworkOutput(NamedTuple):
    cls_tokens: Tensor  # [crops, width], before the head
    cls: FactoredLogits
    patches: FactoredLogits


class Head(nn.Module):
    """DINO's head: an MLP, L2 normalisation, then weight-normalised prototypes."""

    def __init__(self, width: int, hidden: int, bottleneck: int, prototypes: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, hidden)
        self.fc3 = nn.Linear(hidden, bottleneck)
        for linear in (self.fc1, self.fc2, self.fc3):
            nn.init.trunc_normal_(linear.weight, std=0.02)
            nn.init.zeros_(linear.bias)
        bound = 1 / math.sqrt(bottleneck)
        self.direction = nn.Parameter(torch.empty(prototypes, bottleneck).uniform_(-bound, bound))
        self.gain = nn.Parameter(torch.ones(prototypes, 1))

    def forward(self, tokens: Tensor) -> FactoredLogits:
        """In float32, whatever autocast does to the MLP."""
        features = self.fc3(functional.gelu(self.fc2(functional.gelu(self.fc1(tokens)))))
        prototypes = self.direction * (self.gain / torch.linalg.vector_norm(self.direction, dim=1, keepdim=True))
        return FactoredLogits(functional.normalize(features.float(), dim=1, eps=1e-12), prototypes)

    def forward_flops(self, rows: int) -> float:
        weights = self.fc1.weight, self.fc2.weight, self.fc3.weight, self.direction
        return 2 * rows * sum(weight.numel() for weight in weights)


class Network(nn.Module):
    def __init__(self, backbone: Backbone, config: HeadConfig) -> None:
        super().__init__()
        width, patch_bottleneck = backbone.config.hidden_size, config.patch_bottleneck or config.bottleneck
        self.backbone = backbone
        self.cls_head = Head(width, config.hidden, config.bottleneck, config.prototypes)
        self.patch_head = Head(width, config.hidden, patch_bottleneck, config.prototypes) if config.separate else None

    @property
    def heads(self) -> list[Head]:
        return [self.cls_head] if self.patch_head is None else [self.cls_head, self.patch_head]

    def forward(self, views: Views) -> NetworkOutput:
        return self._score(self.backbone(views.crops, views.wanted, views.masks, views.kept), views.cls_rows)

    @forward_method
    def last_blocks(self, crops: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return self.backbone.last_blocks(crops, count)

    @forward_method
    def score(self, tokens: Tensor, cls_rows: int) -> NetworkOutput:
        """The heads alone. `tokens` holds CLS tokens, then patches."""
        return self._score(tokens, cls_rows)

    def _score(self, tokens: Tensor, cls_rows: int) -> NetworkOutput:
        """The outputs are copies, since FSDP warns about views."""
        cls, patches = slice(cls_rows), slice(cls_rows, None)
        if self.patch_head is not None:
            return NetworkOutput(tokens[cls].clone(), self.cls_head(tokens[cls]), self.patch_head(tokens[patches]))
        features, prototypes = self.cls_head(tokens)
        return NetworkOutput(
            tokens[cls].clone(), *(FactoredLogits(features[rows].clone(), prototypes) for rows in (cls, patches))
        )

    def forward_flops(self, views: Views) -> float:
        patch = self.backbone.config.patch_size
        shapes = [(len(stack), 1 + (stack.shape[-1] // patch) ** 2) for stack in views.crops]
        crops = sum(self.backbone.forward_flops(*shape) for shape in shapes)
        patches = len(views.wanted) - views.cls_rows
        return crops + self.heads[0].forward_flops(views.cls_rows) + self.heads[-1].forward_flops(patches)
