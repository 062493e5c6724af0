"""Measures of the features and the targets that need no labels, and the warnings of collapse."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from harness.losses.chunks import chunks
from harness.losses.ibot.targets import TeacherTargets
from harness.losses.ibot.terms import FactoredLogits, entropy

_ROWS = 128
_COLLAPSE_MARGIN = 0.02  # of the largest entropy, ln(prototypes)
_MIN_RANK = 2.0
_MIN_IMAGES = 16  # with fewer, a low rank or a single prototype may be due to the data


def target_monitors(scores: FactoredLogits, targets: TeacherTargets) -> dict[str, float]:
    """In nats. `information` is the mutual information of image and prototype: 0 if all targets are equal."""
    count, mean_entropy = len(scores.features), scores.features.new_zeros(())
    mean, largest = scores.features.new_zeros(len(scores.prototypes)), torch.zeros_like(mean_entropy)
    for rows in chunks(count, _ROWS):
        part = targets[rows]
        mean_entropy += entropy(part) / count
        mean += part.sum(0) / count
        largest = torch.maximum(largest, (scores.features[rows] @ scores.prototypes.T).abs().max())
    usage = entropy(mean)
    values = {
        "entropy": mean_entropy,
        "usage_entropy": usage,
        "information": usage - mean_entropy,
        "max_logit": largest,
    }
    return {name: value.item() for name, value in values.items()}


def effective_rank(tokens: Tensor) -> float:
    """exp of the entropy of the normalised singular values of the unit-length tokens."""
    if not tokens.isfinite().all():
        return math.nan
    values = torch.linalg.svdvals(functional.normalize(tokens, dim=1).cpu().double())
    return entropy(values / values.sum()).exp().item()


def patch_locality(patches: Tensor) -> Tensor:
    """[images, patches, width] -> each image's mean cosine between adjacent patches, less that between any two.

    It is 0 if all patches are alike, and also if they differ at random.
    """
    unit, count = functional.normalize(patches.float(), dim=2), patches.shape[1]
    grid = unit.unflatten(1, (math.isqrt(count), -1))
    down, across = (grid[:, 1:] * grid[:, :-1]).sum(3), (grid[:, :, 1:] * grid[:, :, :-1]).sum(3)
    any_two = (unit.sum(1).square().sum(1) - unit.square().sum((1, 2))) / (count * (count - 1))
    return (down.mean((1, 2)) + across.mean((1, 2))) / 2 - any_two


def collapse_warnings(numbers: Mapping[str, float], prototypes: Mapping[str, int], images: int) -> Iterator[str]:
    if images < _MIN_IMAGES:
        return
    for kind, count in prototypes.items():
        limit, name = math.log(count), kind.replace("cls", "CLS")
        entropy, usage = numbers[f"{kind}_entropy"], numbers[f"{kind}_usage_entropy"]
        if entropy > (1 - _COLLAPSE_MARGIN) * limit:
            yield (
                f"Collapse: the {name} targets are uniform\nTheir entropy is {entropy:.2f} of at most {limit:.2f}, so "
                "they teach nothing. If that lasts, lower loss.teacher.final_temperature or optim.lr."
            )
        elif usage < _COLLAPSE_MARGIN * limit:
            yield (
                f"Collapse: one prototype takes all {name} targets\nThe mean target's entropy is {usage:.2f} of at "
                f"most {limit:.2f}. Use loss.targets=sinkhorn, or raise loss.teacher.temperature."
            )
        elif usage - entropy < _COLLAPSE_MARGIN * limit:
            yield (
                f"Collapse: the {name} targets ignore the image\nAll images get nearly the same target "
                f"({usage - entropy:.3f} nats of information). Lower optim.lr, or raise loss.teacher.momentum."
            )
    if (rank := numbers["effective_rank"]) < _MIN_RANK:
        yield (
            f"Collapse: all images have nearly the same features\nThe effective rank of the CLS tokens is {rank:.1f}. "
            "Look at the crops in the run folder, lower optim.lr, or raise loss.koleo_weight."
        )
