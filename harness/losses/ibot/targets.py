"""A step's global batch, and the teacher's targets for it. Every rank must call, even with no rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from harness.data.images.multicrop import CropBatch
from harness.distributed.device import is_cpu, kind_of
from harness.distributed.tensors import move
from harness.distributed.world import World
from harness.engine.loss import Step
from harness.losses.chunks import Buffers, chunk_rows, chunks, manual_autograd
from harness.losses.ibot.hyperparameters import IbotHyperparameters
from harness.losses.ibot.sinkhorn import column_scales


@dataclass(frozen=True)
class GlobalBatchInfo:
    images: NDArray[np.int64]  # their indices, sorted, so that the order is the same on any layout
    has_masks: bool
    accumulates: bool  # some rank has several micro-batches
    world: World
    groups: Tensor | None  # on the device: each image's group, within which KoLeo finds its neighbour

    @classmethod
    def gather(cls, batches: Sequence[CropBatch], step: Step, group_size: int | None) -> Self:
        """The groups are drawn, since neighbouring indices often share a class. None is smaller than `group_size`."""
        world, groups = step.world, None
        loaded = [index for batch in batches for index in batch.loaded.tolist()]
        own = (loaded, any(batch.masks.any() for batch in batches), len(batches) > 1)
        images, has_masks, accumulates = zip(*world.gather(own), strict=True)
        ordered = np.array(sorted(index for indices in images for index in indices), np.int64)
        if group_size and (count := len(ordered) // group_size) > 1:
            places = step.rng(int(ordered[0]), "koleo").permutation(len(ordered))
            groups = move(torch.from_numpy(places % count), world.device)
        return cls(ordered, any(has_masks), any(accumulates), world, groups)

    def positions(self, batch: CropBatch) -> Tensor:
        """Of its images in `images`, on the device."""
        return move(torch.from_numpy(self.images.searchsorted(batch.loaded.numpy())), self.world.device)

    def all_gather(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """[crops, own images, width] -> [crops, all images, width] on every rank, without gradient."""
        full = tokens.new_zeros(len(tokens), len(self.images), tokens.shape[2], dtype=torch.float32)
        return self.world.sum(full.index_add_(1, positions, tokens.detach().float()))


_MIN_ROWS = 128


def prototype_chunk_rows(chunk_size: int | None, prototypes: Tensor, rows: int) -> int:
    """A part of `chunk_rows`: the bottleneck is narrow, so fewer rows keep a matmul at full speed."""
    parts = 8 if is_cpu(prototypes.device) else 4
    return min(chunk_size or max(chunk_rows(None, prototypes) // parts, _MIN_ROWS), max(rows, 1))


@contextmanager
def prototype_products(like: Tensor) -> Iterator[None]:
    """`manual_autograd`, in which CUDA multiplies float32 matrices in TF32 if the run is in bfloat16."""
    if not (kind_of(like.device) == "cuda" and torch.is_autocast_enabled(like.device.type)):
        with manual_autograd(like):
            yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with manual_autograd(like):
            yield
    finally:
        matmul.fp32_precision = before


@dataclass(frozen=True)
class TeacherTargets:
    """softmax((logits - shift) / temperature), computed lazily for a slice of rows."""

    features: Tensor  # [rows, bottleneck]
    prototypes: Tensor  # [prototypes, bottleneck]
    shift: Tensor  # [prototypes]
    temperature: float

    @classmethod
    def none(cls, prototypes: Tensor) -> "TeacherTargets":
        return cls(prototypes[:0], prototypes, prototypes[:, 0], temperature=1.0)

    def __getitem__(self, rows: slice) -> Tensor:
        with prototype_products(self.features):
            logits = (self.features[rows] @ self.prototypes.T).sub_(self.shift).div_(self.temperature)
            return torch.softmax(logits, dim=1, out=logits)


class TargetNormalizer(nn.Module):
    """Keeps one kind of row, CLS or patches, from collapsing onto a few prototypes."""

    def forward(
        self, features: Sequence[Tensor], prototypes: Tensor, temperature: float, world: World
    ) -> list[TeacherTargets]:
        """The targets of each micro-batch. Some rank must have a row."""
        raise NotImplementedError

    def before_step(self) -> None:
        """Discard what a skipped step left behind."""

    def after_update(self) -> None:
        """Called after the optimiser step."""


class Sinkhorn(TargetNormalizer):
    def __init__(self, iterations: int, chunk_size: int | None) -> None:
        super().__init__()
        self._iterations, self._chunk_size = iterations, chunk_size

    def forward(
        self, features: Sequence[Tensor], prototypes: Tensor, temperature: float, world: World
    ) -> list[TeacherTargets]:
        """With one micro-batch the logits are kept across iterations. With several they are recomputed in chunks."""
        limit = prototype_chunk_rows(self._chunk_size, prototypes, max(map(len, features)))
        buffers, like, kept = Buffers(limit), prototypes.new_zeros(len(prototypes)), len(features) == 1

        def recompute() -> Iterator[Tensor]:
            for part in features:
                yield from (buffers.product("logits", part[rows], prototypes) for rows in chunks(len(part), limit))

        with prototype_products(prototypes):
            full = [features[0] @ prototypes.T] if kept else []
            blocks = (lambda: full) if kept else recompute
            peak, scale, _ = column_scales(blocks, like, temperature, self._iterations, world, kept=kept)
            shift = peak - temperature * scale.log()
        return [TeacherTargets(part, prototypes, shift, temperature) for part in features]


def mean_row(parts: Sequence[Tensor], world: World) -> Tensor:
    """Over the micro-batches of all ranks."""
    rows = torch.cat(list(parts))
    pooled = world.sum(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
    return pooled[:-1] / pooled[-1]


class Centering(TargetNormalizer):
    centre: Tensor

    def __init__(self, prototypes: int, momentum: float) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(prototypes))
        self._momentum = momentum
        self._step_mean: Tensor | None = None  # set with a step's targets, applied after its update

    def forward(
        self, features: Sequence[Tensor], prototypes: Tensor, temperature: float, world: World
    ) -> list[TeacherTargets]:
        if self.training:
            with manual_autograd(prototypes):
                self._step_mean = prototypes @ mean_row(features, world)  # logits are linear in the features
        return [TeacherTargets(part, prototypes, self.centre, temperature) for part in features]

    def before_step(self) -> None:
        self._step_mean = None

    def after_update(self) -> None:
        if self._step_mean is not None:  # None if the step had no such rows
            self.centre.lerp_(self._step_mean, 1 - self._momentum)


def make_normalizer(config: IbotHyperparameters, prototypes: int) -> TargetNormalizer:
    if config.targets == "sinkhorn":
        return Sinkhorn(config.sinkhorn_iterations, config.chunk_size)
    return Centering(prototypes, config.centre_momentum)
