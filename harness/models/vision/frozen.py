"""A frozen backbone that stands in for a student's, whatever its patch size, normalisation and resolution."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.data.images.crop_config import CropGeometry
from harness.models.vision.backbone import Backbone


class FrozenVit(nn.Module):
    """It reads the student's global crops. A crop's tokens are CLS, then patches on the student's grid."""

    prefix = 1
    scale: Tensor
    offset: Tensor

    def __init__(self, backbone: Backbone, mean: list[float], std: list[float], student: CropGeometry) -> None:
        """`mean` and `std` normalise the backbone's own input."""
        super().__init__()
        self.backbone, self.width, self._student = backbone, backbone.width, student
        self.patches = student.grid**2
        own_mean, own_std, their_mean, their_std = (
            torch.tensor(values)[:, None, None] for values in (mean, std, student.mean, student.std)
        )
        self.register_buffer("scale", their_std / own_std, persistent=False)
        self.register_buffer("offset", (their_mean - own_mean) / own_std, persistent=False)

    def length(self, side: int) -> int:
        return 1 + self.patches

    def forward(self, crops: Sequence[Tensor], wanted: Tensor, *_: None) -> Tensor:
        """As `Backbone`, for one stack of crops without masks."""
        (stack,) = crops
        pixels = _resized(torch.addcmul(self.offset, stack, self.scale), side := self._own_side(stack.shape[-1]))
        cls, patches = self.backbone.last_blocks(pixels, 1)
        feature_map = patches.unflatten(1, (side // self.backbone.config.patch_size, -1)).permute(0, 3, 1, 2)
        patches = _resized(feature_map, self._student.grid).flatten(2).transpose(1, 2)
        return torch.cat([cls, patches], dim=1).flatten(0, 1).index_select(0, wanted)

    def _own_side(self, side: int) -> int:
        """At which it cuts a crop into as many patches as the student would."""
        return side // self._student.patch * self.backbone.config.patch_size

    def forward_flops(self, crops: int, side: int) -> float:
        return self.backbone.forward_flops(crops, self._own_side(side))


def _resized(maps: Tensor, side: int) -> Tensor:
    return maps if maps.shape[-1] == side else functional.interpolate(maps, (side, side), mode="bicubic")
