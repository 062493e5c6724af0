"""DINO, iBOT and KoLeo, as sums over a micro-batch. The student's logits exist only a chunk at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from harness.losses.chunks import Buffers, chunks, manual_autograd, tiles, with_gradients
from harness.losses.ibot.targets import TeacherTargets, prototype_chunk_rows, prototype_products

_KOLEO_EPSILON = 1e-8
_NEIGHBOUR_ROWS = 1024


class FactoredLogits(NamedTuple):
    """Logits, as their factors: features @ prototypes.T"""

    features: Tensor  # [rows, bottleneck]
    prototypes: Tensor  # [prototypes, bottleneck]


class Dino(NamedTuple):
    total: Tensor  # to be divided by images x (2 + 2 x local crops)
    of_global: Tensor  # its two parts, unweighted and without gradient
    of_local: Tensor


def dino(
    student: FactoredLogits,
    targets: Tensor,
    temperature: float,
    chunk_size: int | None = None,
    local_weight: float = 1.0,
) -> Dino:
    """Each crop predicts the targets of the other global crops of its image. Rows run crop by crop, global first."""
    images, device = len(targets) // 2, targets.device
    first, second = targets[:images], targets[images:]
    table = torch.cat([second, first, (first + second) / 2])  # CE is linear in the target, so a local crop needs one
    rows = torch.arange(len(student.features), device=device)
    is_local = rows >= 2 * images
    entries = torch.where(is_local, 2 * images + rows % max(images, 1), rows)
    weights = 1.0 + (2 * local_weight - 1) * is_local
    total, each = _cross_entropy(student, lambda some: table[entries[some]], weights, temperature, chunk_size)
    return Dino(total, each[: 2 * images].sum(), each[2 * images :].sum() / local_weight)


def ibot(
    student: FactoredLogits,
    targets: TeacherTargets | Tensor,
    weights: Tensor,
    temperature: float,
    chunk_size: int | None = None,
) -> Tensor:
    """Over masked patches. To be divided by 2 x images."""
    return _cross_entropy(student, targets.__getitem__, weights, temperature, chunk_size)[0]


def entropy(probs: Tensor) -> Tensor:
    """In nats, summed over rows. An NPU lacks `special.entr`."""
    return -torch.xlogy(probs, probs).sum()


def patch_weights(masks: Tensor) -> Tensor:
    """[crops, patches] -> for each masked patch, 1 over the number masked in its crop."""
    counts = masks.sum(1)
    return (1 / counts).repeat_interleave(counts)


def _cross_entropy(
    student: FactoredLogits,
    targets_of: Callable[[slice], Tensor],
    weights: Tensor,
    temperature: float,
    chunk_size: int | None,
) -> tuple[Tensor, Tensor]:
    """The weighted sum over rows, and each row's term. The gradient is computed chunk by chunk in the forward pass."""
    features, prototypes = student
    wants_gradient = torch.is_grad_enabled()
    with prototype_products(features):
        limit = prototype_chunk_rows(chunk_size, prototypes, len(features))
        buffers, scaled, losses = Buffers(limit), features / temperature, torch.empty_like(weights)
        gradients = [torch.empty_like(features), torch.zeros_like(prototypes)] if wants_gradient else []
        for rows in chunks(len(features), limit):
            logits, targets = buffers.product("logits", scaled[rows], prototypes), targets_of(rows)
            for tile in tiles(logits):
                losses[rows][tile] = -torch.linalg.vecdot(logits[tile].log_softmax(1), targets[tile])
                if wants_gradient:
                    torch.softmax(logits[tile], dim=1, out=logits[tile]).sub_(targets[tile])
            del targets  # or two chunks of them would exist at once
            if wants_gradient:
                gradients[0][rows] = (logits @ prototypes) * (weights[rows, None] / temperature)
                gradients[1].addmm_(logits.T, scaled[rows] * weights[rows, None])
        losses *= weights
    return with_gradients(losses.sum(), gradients, student) if wants_gradient else losses.sum(), losses


class Koleo(NamedTuple):
    """KoLeo at given CLS tokens. To be divided by the number of images."""

    losses: Tensor  # [crops, images]
    gradient: Tensor  # [crops, images, width]: of the whole step's sum, so through both ends of a distance

    @classmethod
    def at(cls, tokens: Tensor, groups: Tensor | None = None) -> "Koleo":
        """`tokens`, [crops, images, width], must hold all of the step's images, and at least two."""
        with manual_autograd(tokens), torch.enable_grad():
            tokens = tokens.detach().float().requires_grad_()
            unit = functional.normalize(tokens, dim=2, eps=_KOLEO_EPSILON)
            nearest = torch.stack([crop.index_select(0, neighbours(crop.detach(), groups)) for crop in unit])
            losses = -(torch.linalg.vector_norm(unit - nearest + _KOLEO_EPSILON, dim=2) + _KOLEO_EPSILON).log()
            return cls(losses.detach(), *torch.autograd.grad(losses.sum(), tokens))

    def of(self, positions: Tensor) -> "Koleo":
        return Koleo(self.losses[:, positions], self.gradient[:, positions])

    def attach_to(self, tokens: Tensor) -> Tensor:
        """The summed loss, with the precomputed gradient attached to `tokens`."""
        return with_gradients(self.losses.sum(), [self.gradient.view(tokens.shape).clone()], [tokens])


def neighbours(unit: Tensor, groups: Tensor | None = None) -> Tensor:
    """For each row, the other row of its group with the largest dot product."""
    found = []
    for rows in chunks(len(unit), _NEIGHBOUR_ROWS):
        similarity = unit[rows] @ unit.T
        similarity.diagonal(rows.start).fill_(-torch.inf)
        if groups is not None:
            similarity.masked_fill_(groups[rows, None] != groups, -torch.inf)
        found.append(similarity.argmax(1))
    return torch.cat(found)
