"""Metrics and warnings for collapse of the teacher."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from harness.losses.chunks import chunks
from harness.losses.ibot.targets import TeacherTargets
from harness.losses.ibot.terms import FactoredLogits

_ROWS = 128
_COLLAPSE_MARGIN = 0.02  # of the largest entropy, ln(prototypes)
_MIN_RANK = 2.0
_MIN_IMAGES = 16  # with fewer, a low rank or a single prototype may be due to the data


def target_monitors(scores: FactoredLogits, targets: TeacherTargets) -> dict[str, float]:
    """In nats. `information` is the mutual information of image and prototype: 0 if all targets are equal."""
    count, entropy = len(scores.features), scores.features.new_zeros(())
    mean, largest = scores.features.new_zeros(len(scores.prototypes)), torch.zeros_like(entropy)
    for rows in chunks(count, _ROWS):
        part = targets[rows]
        entropy += torch.special.entr(part).sum() / count
        mean += part.sum(0) / count
        largest = torch.maximum(largest, (scores.features[rows] @ scores.prototypes.T).abs().max())
    usage = torch.special.entr(mean).sum()
    values = {"entropy": entropy, "usage_entropy": usage, "information": usage - entropy, "max_logit": largest}
    return {name: value.item() for name, value in values.items()}


def effective_rank(tokens: Tensor) -> float:
    """exp of the entropy of the normalised singular values of the unit-length tokens."""
    if not tokens.isfinite().all():
        return math.nan
    values = torch.linalg.svdvals(functional.normalize(tokens, dim=1).cpu().double())
    return torch.special.entr(values / values.sum()).sum().exp().item()


def collapse_warnings(numbers: Mapping[str, float], prototypes: int, images: int) -> Iterator[str]:
    if images < _MIN_IMAGES:
        return
    limit = math.log(prototypes)
    for kind, name in (("cls", "CLS"), ("patch", "patch")):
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
