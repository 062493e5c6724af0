"""Image grids of the student's crops and of the PCA of the teacher's patch tokens."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from harness.data.images.crop_config import CropGeometry
from harness.data.images.multicrop import CropBatch

_MIN_SIDE = 96  # smaller crops are enlarged
_GAP = 4
_TINT = (1.0, 0.2, 0.6)


def crop_sheet(batch: CropBatch, geometry: CropGeometry) -> NDArray[np.uint8]:
    """A row for each image: each global crop, plain and with its masked patches tinted, then the local crops."""
    tint, columns = torch.tensor(_TINT)[:, None, None], []
    for crops, masks in zip(batch.global_crops, batch.masks, strict=True):
        plain = _colours(crops, geometry)
        covered = _enlarged(masks.view(-1, 1, geometry.grid, geometry.grid), geometry.patch)
        columns += [plain, torch.where(covered, 0.3 * plain + 0.7 * tint, plain)]
    return _sheet(columns + [_colours(crops, geometry) for crops in batch.local_crops], geometry)


def pca_sheet(crops: Tensor, patches: Tensor, geometry: CropGeometry) -> NDArray[np.uint8]:
    """A column per image: the crop, and below it the patch tokens' first three principal components as RGB."""
    tokens = patches.flatten(0, 1).cpu().nan_to_num()
    tokens = tokens - tokens.mean(0)
    axes = torch.linalg.svd(tokens, full_matrices=False).Vh[:3]
    axes = axes * axes.sum(1, keepdim=True).sign()  # fix each axis's sign, so that colours do not flip
    components = functional.pad(tokens @ axes.T, (0, 3 - len(axes)))
    low, high = components.quantile(torch.tensor([0.02, 0.98]), dim=0)
    maps = ((components - low) / (high - low).clamp(min=1e-12)).view(-1, geometry.grid, geometry.grid, 3)
    pairs = torch.stack([_colours(crops, geometry), _enlarged(maps.permute(0, 3, 1, 2), geometry.patch)], dim=1)
    return _sheet(list(pairs), geometry)


def _colours(crops: Tensor, geometry: CropGeometry) -> Tensor:
    mean, std = (torch.tensor(values)[:, None, None] for values in (geometry.mean, geometry.std))
    return (crops * std + mean).expand(-1, 3, -1, -1)


def _enlarged(pictures: Tensor, factor: int) -> Tensor:
    return pictures.repeat_interleave(factor, dim=2).repeat_interleave(factor, dim=3)


def _sheet(columns: list[Tensor], geometry: CropGeometry) -> NDArray[np.uint8]:
    """Each column is [rows, 3, side, side], from 0 to 1."""
    zoomed = [_enlarged(column, -(-_MIN_SIDE // geometry.global_side)) for column in columns]
    height = max(column.shape[2] for column in zoomed) + _GAP
    cells = [functional.pad(column, (0, _GAP, 0, height - column.shape[2]), value=1.0) for column in zoomed]
    sheet = torch.cat(cells, dim=3).permute(0, 2, 3, 1).flatten(0, 1)
    return sheet.clamp(0, 1).mul(255).round().to(torch.uint8).numpy()
