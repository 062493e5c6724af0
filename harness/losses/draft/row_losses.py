"""Row losses between the draft's distribution q and the teacher's p, both over the draft's vocabulary.

With TV = sum |q - p| / 2, the acceptance rate is a = 1 - TV. Gradients are with respect to the draft's logits:

    kl     KL(p, q)                       q - p
    tv     TV                             q (s - <s, q>) / 2,  s = sign(q - p)
    nla    -log a                         that of TV, divided by a
    lk     m KL + (1 - m) TV              with m = exp(-3 a) held constant
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from harness.losses import kernels
from harness.losses.chunks import RowScores, argmax, tiles
from harness.losses.draft.architecture import RowLoss

_MIN_ACCEPTANCE = 1e-5
_LK_SHARPNESS = 3.0


class TeacherRows(NamedTuple):
    """One row for each source."""

    probs: Tensor
    entropy: Tensor
    prediction: Tensor
    top_prob: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor) -> "TeacherRows":
        """It may overwrite `logits`."""
        probs, entropies = logits.float(), []
        for tile in tiles(probs):
            log_p = probs[tile].log_softmax(dim=1)
            entropies.append(-vecdot(torch.exp(log_p, out=probs[tile]), log_p))
        prediction = argmax(probs)
        return cls(probs, torch.cat(entropies), prediction[:, 0], probs.gather(1, prediction)[:, 0])


def divergence_(
    logits: Tensor,
    teacher_probs: Tensor,
    teacher_entropy: Tensor,
    source_of: Tensor,
    labels: Tensor,
    weights: Tensor,
    l1_weights: Tensor | None,
    *,
    kind: RowLoss,
) -> tuple[RowScores, Tensor, Tensor]:
    """The scores, the row loss and the L1 distance. `logits` become the gradient of the two's weighted sum."""
    log_q, p = logits.float().log_softmax(dim=1), teacher_probs.index_select(0, source_of)
    prediction = argmax(log_q)
    scores = RowScores(-log_q.gather(1, labels)[:, 0], prediction[:, 0], log_q.gather(1, prediction)[:, 0].exp())
    kl = -vecdot(p, log_q) - teacher_entropy[source_of]
    q = log_q.exp_()
    difference = q - p
    accepted = torch.minimum(q, p).sum(dim=1)
    tv = 1 - accepted
    if kind == "kl":
        loss, of_kl, of_tv = kl, weights, None
    elif kind == "tv":
        loss, of_kl, of_tv = tv, None, weights
    elif kind == "nla":
        accepted = accepted.clamp(min=_MIN_ACCEPTANCE)
        loss, of_kl, of_tv = -accepted.log(), None, weights * (accepted > _MIN_ACCEPTANCE) / accepted
    else:
        share = (-_LK_SHARPNESS * accepted).exp()
        loss, of_kl, of_tv = torch.lerp(tv, kl, share), weights * share, weights * (1 - share)
    if l1_weights is not None:
        of_tv = 2 * l1_weights + (0 if of_tv is None else of_tv)

    gradient = torch.zeros_like(q[:, :1]) if of_kl is None else difference * of_kl[:, None]
    if of_tv is not None:
        below = q * (difference < 0)  # the table's form, without its cancellation where q and p hardly overlap
        gradient = (q * below.sum(dim=1, keepdim=True)).sub_(below).mul_(of_tv[:, None]).add_(gradient)
    logits.copy_(gradient)
    return scores, loss, 2 * tv


fused_divergence_ = kernels.fused(divergence_)
