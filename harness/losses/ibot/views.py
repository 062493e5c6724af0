"""What a network reads of a micro-batch. Built on the host, to avoid host syncs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.data.images.multicrop import CropBatch
from harness.engine.loss import Step
from harness.losses.ibot.hyperparameters import IbotHyperparameters
from harness.models.vision.backbone import Backbone, has_rope
from harness.models.vision.blocks import KeptRows, kept_rows
from harness.models.vision.frozen import FrozenVit
from harness.models.vision.rope import WARP_UNIFORMS, warps_of

Patches = Literal["none", "masked", "all"]  # of the global crops, whose outputs are wanted


class Draws(NamedTuple):
    """What is random in the student's forward pass. It is drawn per image, so it is the same on any layout."""

    kept: NDArray[np.bool_] | None = None  # [blocks, 2, crops]: whether a crop runs a residual branch
    scale: float = 1.0  # 1 / keep probability
    warps: Tensor | None = None  # of RoPE's coordinates

    @classmethod
    def of(cls, batch: CropBatch, backbone: Backbone, config: IbotHyperparameters, step: Step) -> Self:
        def uniforms(purpose: str, *shape: int) -> NDArray[np.float64]:
            """[*shape, crops]"""
            per_image = (*shape, 2 + len(batch.local_crops))
            draws = [step.rng(index, purpose).random(per_image) for index in batch.loaded.tolist()]
            return np.stack(draws, axis=-1).reshape(*shape, -1)

        if not (step.training and len(batch.loaded)):
            return cls()
        kept, warps, rate = None, None, config.stochastic_depth
        if rate:
            kept = uniforms("depth", len(backbone.blocks), 2) >= rate
        if has_rope(backbone.config):
            warps = warps_of(uniforms("rope", WARP_UNIFORMS).T, *config.rope.ranges(backbone.config))
        return cls(kept, 1 / (1 - rate), warps)


_NO_DRAWS = Draws()


@dataclass(frozen=True)
class Views:
    """A network's input crops, and which output tokens to keep."""

    crops: tuple[Tensor, ...]  # one stack for each size, crop by crop: all first global crops, then all second ones
    wanted: Tensor  # indices of each crop's CLS token, then of patches
    masks: Tensor | None
    kept: list[KeptRows] | None  # stochastic depth
    warps: Tensor | None
    cls_rows: int
    scored: Tensor | None  # if all patches are wanted: which of `wanted` go through the heads

    @classmethod
    def of(
        cls,
        stacks: list[Tensor],  # each is [crops of an image, images, channels, side, side]; the global ones come first
        masks: Tensor,  # [2, images, patches]: the patches whose outputs are scored
        backbone: Backbone | FrozenVit,
        *,
        hidden: Tensor | None = None,  # like `masks`: the patches that the mask token replaces
        patches: Patches = "masked",
        draws: Draws = _NO_DRAWS,
    ) -> Self:
        crops, masks = tuple(stack.flatten(0, 1) for stack in stacks if len(stack)), masks.flatten(0, 1)
        shapes = tuple((len(stack), backbone.length(stack.shape[-1])) for stack in crops)
        lengths = np.concatenate([np.full(*shape) for shape in shapes])
        starts, scored = lengths.cumsum() - lengths, None
        chosen = masks.numpy() if patches == "masked" else np.full(masks.shape, patches == "all")
        crop, patch = chosen.nonzero()
        wanted = np.concatenate([starts, starts[crop] + backbone.prefix + patch])
        if patches == "all":
            scored = torch.from_numpy(np.flatnonzero(np.append(np.ones(len(starts), np.bool_), masks.numpy())))
        if not len(starts):  # run one blank crop with no outputs, so that every weight gets a zero gradient
            crops = (crops[0].new_zeros(1, *crops[0].shape[1:]),)
            hidden = None if hidden is None else hidden.new_zeros(1, 1, masks.shape[1])
        kept = None if draws.kept is None else kept_rows(draws.kept[..., : len(starts)], draws.scale, shapes, wanted)
        hidden = None if hidden is None else hidden.flatten(0, 1)
        return cls(crops, torch.from_numpy(wanted), hidden, kept, draws.warps, len(starts), scored)

    def forward_flops(self, backbone: Backbone | FrozenVit) -> float:
        return sum(backbone.forward_flops(len(stack), stack.shape[-1]) for stack in self.crops)
