"""The vocabulary-sized part of the draft losses, with the gradient formed in the forward pass.

With logits z = W h + B f, the draft's distribution q = softmax(z) and the teacher's p:

    CE = -log q[label]      dCE/dz = q - onehot(label)
    L1 = sum |q - p|        dL1/dz = q (s - <s, q>),  s = sign(q - p)

The gradient overwrites the logits and is propagated to h, f and B at once, so no slots x vocabulary tensor
outlives its chunk. The elementwise work is done in place, or fused by `harness.losses.kernels`.
`row_losses.py` has the other row losses, and `tests/losses/draft/reference.py` the plain autograd version.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from harness.distributed.device import FastPath
from harness.losses import kernels
from harness.losses.chunks import RowScores, chunk_rows, manual_autograd, product_dtype, tiles
from harness.losses.draft.architecture import RowLoss
from harness.losses.draft.blocks import Slots
from harness.losses.draft.logits import ChunkedLogits, Correction
from harness.losses.draft.row_losses import TeacherRows, divergence_, fused_divergence_
from harness.models.head import OutputHead


class Scored(NamedTuple):
    loss: Tensor  # with its gradient
    scores: RowScores
    teacher: RowScores | None = None  # unless the row loss is CE. Its `loss` is the L1 distance
    candidates: Tensor = torch.empty(0)  # [slots, top_k]: draft ids, the most likely first


class VocabularyHead:
    """The target's frozen output matrix, or its rows `tokens`; q is 0 for all other tokens.

    The teacher's logits have the target's bias and cap. The draft's have neither, as in the servers.
    In the scores, predictions are target ids, and a label outside the draft vocabulary has a CE of 0.
    """

    def __init__(
        self,
        target: OutputHead,
        tokens: Tensor | None,
        chunk_size: int | None,
        fused: FastPath | None = None,
        row_loss: RowLoss = "ce",
    ) -> None:
        self.target, self.tokens, self.chunk_size = target, tokens, chunk_size
        self.fused, self.row_loss = fused, row_loss
        self.teacher = target  # over the draft's vocabulary
        self._draft_ids = ids = torch.arange(len(target.weight), device=target.weight.device)
        if tokens is not None:
            self.teacher = OutputHead(
                target.weight[tokens], None if target.bias is None else target.bias[tokens], target.cap
            )
            self._draft_ids = torch.full_like(ids, -1).scatter_(0, tokens, ids[: len(tokens)])
        self.weight = self.teacher.weight

    @property
    def is_fused(self) -> bool:
        return self.fused is not None and self.fused.enabled

    @property
    def pools_sources(self) -> bool:
        """Whether a correction may be `per_source`. Its gradient is then summed over slots, which needs float32."""
        return self.row_loss == "ce" and not self.is_fused and product_dtype(self.weight) == torch.float32

    def draft_ids(self, target_ids: Tensor) -> Tensor:
        """-1 outside the draft's vocabulary."""
        return self._draft_ids[target_ids]

    def score(
        self,
        hidden: Tensor,
        teacher: Tensor,
        slots: Slots,
        weights: Tensor | None,
        *,
        correction: Correction | None = None,
        output: Tensor | None = None,
        l1_weights: Tensor | None = None,
        top_k: int = 0,
    ) -> Scored:
        """The weighted sum of the row loss. Without `weights` it is unreduced, and only `hidden` may be trained.

        Here and below `hidden` is [slots, hidden], and `teacher` the target's last hidden state, [sources, hidden].
        `output` is a draft's own matrix, in place of the target's rows.
        """
        work, is_ce = self._work(hidden, slots, correction, output), self.row_loss == "ce"
        scores, teacher_scores, values = work.new_scores(), work.new_scores(), work.new_scores().loss
        candidates = torch.zeros(len(hidden), top_k, dtype=torch.int64, device=hidden.device)
        factors = (work.covered if is_ce else torch.ones_like(values)) * (1 if weights is None else weights)
        with manual_autograd(hidden):
            for rows in work.chunks:
                logits = work.corrected_logits(rows)
                if top_k:
                    candidates[rows] = logits.topk(top_k).indices
                if is_ce:
                    self._cross_entropy(work, logits, rows, scores, factors)
                else:
                    sources, source_of = slots.sources_of(rows)
                    by_source = TeacherRows.from_logits(work.teacher_logits(teacher[sources], self.teacher))
                    teacher_scores.prediction[rows] = work.target_ids(by_source.prediction[source_of])
                    teacher_scores.top_prob[rows] = by_source.top_prob[source_of]
                    divergence = fused_divergence_ if self.is_fused else divergence_
                    for tile in [slice(0, len(logits))] if self.is_fused else tiles(logits):
                        span = _within(rows, tile)
                        of_teacher = by_source.probs, by_source.entropy, source_of[tile]
                        per_row = work.labels[span], factors[span], None if l1_weights is None else l1_weights[span]
                        found = divergence(logits[tile], *of_teacher, *per_row, kind=self.row_loss)
                        work.record(scores, span, found[0])
                        values[span], teacher_scores.loss[span] = found[1:]
                work.backward_hidden(rows, logits)
                work.backward_correction(rows, logits)
        loss = scores.loss if is_ce else values
        if weights is not None:
            loss = (factors * loss + (0 if l1_weights is None else l1_weights * teacher_scores.loss)).sum()
        return Scored(work.attach(loss), scores, None if is_ce else teacher_scores, candidates)

    def mixed(
        self, hidden: Tensor, correction: Correction, teacher: Tensor, slots: Slots, base_share: float
    ) -> tuple[Scored, RowScores]:
        """The weighted sum of (1 - base_share) loss(W h + B f) + base_share loss(W h), and the latter's scores too."""
        if self.row_loss != "ce":
            corrected = self.score(hidden, teacher, slots, (1 - base_share) * slots.weights, correction=correction)
            alone = self.score(hidden if base_share else hidden.detach(), teacher, slots, base_share * slots.weights)
            return corrected._replace(loss=corrected.loss + alone.loss), alone.scores
        work = self._work(hidden, slots, correction)
        final, base = work.new_scores(), work.new_scores()
        final_weights, base_weights = (share * slots.weights * work.covered for share in (1 - base_share, base_share))
        with manual_autograd(hidden):
            for rows in work.chunks:
                logits, added = work.base_logits(rows), work.correction(rows)
                if self.is_fused:
                    weights = final_weights[rows], base_weights[rows]
                    found = kernels.mixed_cross_entropy_(logits, added, work.labels[rows], *weights)
                    work.record(final, rows, found[0])
                    work.record(base, rows, found[1])
                else:
                    for tile in tiles(logits):
                        span = _within(rows, tile)
                        work.cross_entropy(added[tile].add_(logits[tile]), span, final, final_weights)
                        work.cross_entropy(logits[tile], span, base, base_weights)
                        logits[tile] += added[tile]
                work.backward_hidden(rows, logits)
                work.backward_correction(rows, added)
        return Scored(work.attach((final_weights * final.loss + base_weights * base.loss).sum()), final), base

    def distil(
        self, hidden: Tensor, correction: Correction, teacher: Tensor, slots: Slots, ce_weight: float, l1_weight: float
    ) -> tuple[Tensor, RowScores, RowScores]:
        """The weighted sum of the row loss and L1, the draft's scores, and the teacher's, whose `loss` is the L1.

        Beside CE, L1 is to the target's whole distribution. Beside any other row loss, it is to the same as that.
        """
        if self.row_loss != "ce":
            weights, l1 = ce_weight * slots.weights, l1_weight * slots.weights if l1_weight else None
            found = self.score(hidden, teacher, slots, weights, correction=correction, l1_weights=l1)
            assert found.teacher is not None
            return found.loss, found.scores, found.teacher
        work = self._work(hidden, slots, correction, widest=self.target.weight)
        scores, teacher_scores = work.new_scores(), work.new_scores()
        ce_weights, l1_weights = ce_weight * slots.weights * work.covered, l1_weight * slots.weights
        with manual_autograd(hidden):
            for rows in work.chunks:
                sources, source_of = slots.sources_of(rows)
                feature_rows = sources if correction.per_source else rows
                teacher_logits, logits = work.teacher_logits(teacher[sources], self.target), work.base_logits(rows)
                added = work.correction(feature_rows)
                if self.is_fused:
                    per_row = work.labels[rows], ce_weights[rows], l1_weights[rows]
                    own, teachers = kernels.distil_(logits, added, teacher_logits, source_of, self.tokens, *per_row)
                    work.record(scores, rows, own)
                    for total, part in zip(teacher_scores, teachers, strict=True):
                        total[rows] = part
                else:
                    probs = work.teacher_probs(teacher_logits, source_of, rows, teacher_scores)
                    for tile in tiles(logits):
                        span, z = _within(rows, tile), logits[tile].float()
                        z += work.rows_of(added, source_of[tile], "added") if correction.per_source else added[tile]
                        q, p = work.softmax(z, span, scores), work.rows_of(probs, source_of[tile], "teacher_rows")
                        teacher_scores.loss[span] += work.distil(logits[tile], q, p, span, ce_weights, l1_weights)
                if work.wants_gradient:
                    work.backward_hidden(rows, logits)
                    pooled = added.zero_().index_add_(0, source_of, logits) if correction.per_source else logits
                    work.backward_correction(feature_rows, pooled)
        return work.attach((ce_weights * scores.loss + l1_weights * teacher_scores.loss).sum()), scores, teacher_scores

    def _work(
        self,
        hidden: Tensor,
        slots: Slots,
        correction: Correction | None,
        output: Tensor | None = None,
        widest: Tensor | None = None,
    ) -> ChunkedLogits:
        max_rows = chunk_rows(self.chunk_size, self.weight if widest is None else widest)
        weight = self.weight if output is None else output
        return ChunkedLogits(hidden, weight, correction, self.draft_ids(slots.labels), self.tokens, max_rows)

    def _cross_entropy(
        self, work: ChunkedLogits, logits: Tensor, rows: slice, scores: RowScores, weights: Tensor
    ) -> None:
        if self.is_fused:
            work.record(scores, rows, kernels.cross_entropy_(logits, work.labels[rows], weights[rows])[0])
        else:
            for tile in tiles(logits):
                work.cross_entropy(logits[tile], _within(rows, tile), scores, weights)


def _within(rows: slice, tile: slice) -> slice:
    return slice(rows.start + tile.start, rows.start + tile.stop)
