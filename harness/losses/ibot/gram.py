"""Gram anchoring: the similarities between the student's patches are held to those of an earlier teacher."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.distributed.tensors import local_part
from harness.losses.chunks import chunks, manual_autograd, with_gradients
from harness.losses.ibot.hyperparameters import GramConfig
from harness.losses.ibot.views import Views
from harness.models.vision.backbone import Backbone
from harness.models.vision.frozen import FrozenVit

_MAX_ENTRIES = 2**24  # of the similarity matrices that exist at once, unless one alone has more


def gram(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean squared difference of the patches' cosines, summed over crops. Each is [crops, patches, its width]."""
    ours, theirs = (functional.normalize(tokens.float(), dim=2) for tokens in (student, teacher))
    entries, wants_gradient = ours.shape[1] ** 2, torch.is_grad_enabled()
    with manual_autograd(ours):
        total, gradient = ours.new_zeros(()), torch.empty_like(ours)
        for rows in chunks(len(ours), max(1, _MAX_ENTRIES // entries)):
            difference = (ours[rows] @ ours[rows].mT).baddbmm_(theirs[rows], theirs[rows].mT, alpha=-1)
            if wants_gradient:
                torch.bmm(difference, ours[rows], out=gradient[rows]).mul_(4 / entries)
            total += difference.square_().sum() / entries
    return with_gradients(total, [gradient], [ours]) if wants_gradient else total


class GramAnchor(nn.Module):
    def __init__(self, config: GramConfig, teacher: FrozenVit) -> None:
        super().__init__()
        self.config, self.teacher = config, teacher

    def before_step(self, number: int, averaged: Backbone) -> None:
        """Copies the averaged teacher when that is due. It depends on the step alone, so a resume needs no count."""
        if self.config.copies_after(number - 1):
            own, theirs = ([local_part(weight) for weight in each.parameters()] for each in (self.teacher, averaged))
            torch._foreach_copy_(own, theirs)

    def targets(self, views: Views) -> Tensor:
        """[global crops, patches, width]. Every rank must call."""
        with torch.no_grad():
            tokens = self.teacher(views.crops, views.wanted)[views.cls_rows :]
        return tokens.view(views.cls_rows, self.teacher.patches, self.teacher.width)
