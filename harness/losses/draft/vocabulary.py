"""The vocabulary-sized part of the draft losses, with the gradient formed in the forward pass.

With logits z = W h + B f, the draft's distribution q = softmax(z) and the teacher's p:

    CE = -log q[label]      dCE/dz = q - onehot(label)
    L1 = sum |q - p|        dL1/dz = q (s - <s, q>),  s = sign(q - p)

The gradient overwrites the logits and is propagated to h, f and B at once, so no slots x vocabulary tensor
outlives its chunk. The elementwise work is done in place, or fused by `harness.losses.kernels`.
`tests/losses/draft/reference.py` has the plain autograd version.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from harness.distributed.device import FastPath
from harness.losses import kernels
from harness.losses.chunks import (
    Buffers,
    RowScores,
    add_product,
    argmax,
    chunk_rows,
    chunks,
    manual_autograd,
    product_dtype,
    softmax_,
    tiles,
    with_gradients,
)
from harness.losses.draft.blocks import Slots
from harness.models.head import OutputHead


class Correction(NamedTuple):
    """A trainable low-rank addition B f to the logits."""

    features: Tensor  # f: [slots, rank], or [sources, rank] if `per_source`
    weight: Tensor  # B: [draft vocabulary, rank]
    per_source: bool = False


class VocabularyHead:
    """The target's frozen output matrix, or its rows `tokens`; q is 0 for all other tokens.

    The teacher's logits have the target's bias and cap. The draft's have neither, as in the servers.
    In the scores, predictions are target ids, and a label outside the draft vocabulary has a CE of 0.
    """

    def __init__(
        self, target: OutputHead, tokens: Tensor | None, chunk_size: int | None, fused: FastPath | None = None
    ) -> None:
        self.target, self.tokens, self.chunk_size, self.fused = target, tokens, chunk_size, fused
        target_weight = target.weight
        self.weight = target_weight if tokens is None else target_weight[tokens]
        self._draft_ids = ids = torch.arange(len(target_weight), device=target_weight.device)
        if tokens is not None:
            self._draft_ids = torch.full_like(ids, -1).scatter_(0, tokens, ids[: len(tokens)])

    @property
    def is_fused(self) -> bool:
        return self.fused is not None and self.fused.enabled

    @property
    def pools_sources(self) -> bool:
        """Whether a correction may be `per_source`. Its gradient is then summed over slots, which needs float32."""
        return not self.is_fused and product_dtype(self.weight) == torch.float32

    def draft_ids(self, target_ids: Tensor) -> Tensor:
        """-1 outside the draft's vocabulary."""
        return self._draft_ids[target_ids]

    def slot_ce(self, hidden: Tensor, slots: Slots) -> tuple[Tensor, RowScores]:
        """Each slot's unreduced CE. `hidden` is [slots, hidden], here and below."""
        work = _ChunkedLogits(self, hidden, slots)
        scores = work.new_scores()
        with manual_autograd(hidden):
            for rows in work.chunks:
                logits = work.base_logits(rows)
                if self.is_fused:
                    work.record(scores, rows, kernels.cross_entropy_(logits, work.labels[rows], work.covered[rows])[0])
                else:
                    for tile in tiles(logits):
                        work.cross_entropy(logits[tile], _within(rows, tile), scores, work.covered)
                work.backward_hidden(rows, logits)
        return work.attach(scores.loss), scores

    def mixed_ce(
        self, hidden: Tensor, correction: Correction, slots: Slots, base_share: float
    ) -> tuple[Tensor, RowScores, RowScores]:
        """The weighted sum of (1 - base_share) CE(W h + B f) + base_share CE(W h), and the scores of each."""
        work = _ChunkedLogits(self, hidden, slots, correction)
        final, base = work.new_scores(), work.new_scores()
        final_weights, base_weights = (share * slots.weights * work.covered for share in (1 - base_share, base_share))
        with manual_autograd(hidden):
            for rows in work.chunks:
                logits, corrected = work.base_logits(rows), work.correction(rows)
                if self.is_fused:
                    weights = final_weights[rows], base_weights[rows]
                    found = kernels.mixed_cross_entropy_(logits, corrected, work.labels[rows], *weights)
                    work.record(final, rows, found[0])
                    work.record(base, rows, found[1])
                else:
                    for tile in tiles(logits):
                        span = _within(rows, tile)
                        work.cross_entropy(corrected[tile].add_(logits[tile]), span, final, final_weights)
                        work.cross_entropy(logits[tile], span, base, base_weights)
                        logits[tile] += corrected[tile]
                work.backward_hidden(rows, logits)
                work.backward_correction(rows, corrected)
        return work.attach((final_weights * final.loss + base_weights * base.loss).sum()), final, base

    def distil(
        self, hidden: Tensor, correction: Correction, teacher: Tensor, slots: Slots, ce_weight: float, l1_weight: float
    ) -> tuple[Tensor, RowScores, RowScores]:
        """The weighted sum of CE and L1, the draft's scores, and the teacher's, whose `loss` is the L1 distance.

        `teacher` is the target's last hidden state, [sources, hidden].
        """
        work = _ChunkedLogits(self, hidden, slots, correction, widest=self.target.weight)
        scores, teacher_scores = work.new_scores(), work.new_scores()
        ce_weights, l1_weights = ce_weight * slots.weights * work.covered, l1_weight * slots.weights
        with manual_autograd(hidden):
            for rows in work.chunks:
                sources, source_of = slots.sources_of(rows)
                feature_rows = sources if correction.per_source else rows
                taught, logits = work.teacher_logits(teacher[sources]), work.base_logits(rows)
                added = work.correction(feature_rows)
                if self.is_fused:
                    per_row = work.labels[rows], ce_weights[rows], l1_weights[rows]
                    own, teachers = kernels.distil_(logits, added, taught, source_of, self.tokens, *per_row)
                    work.record(scores, rows, own)
                    for total, part in zip(teacher_scores, teachers, strict=True):
                        total[rows] = part
                else:
                    probs = work.teacher_probs(taught, source_of, rows, teacher_scores)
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


class _ChunkedLogits:
    """The state of one call: operands in the matmul dtype, reused buffers, and accumulated gradients."""

    def __init__(
        self,
        head: VocabularyHead,
        hidden: Tensor,
        slots: Slots,
        correction: Correction | None = None,
        widest: Tensor | None = None,
    ) -> None:
        max_rows = chunk_rows(head.chunk_size, head.weight if widest is None else widest)
        self.chunks = list(chunks(len(hidden), max_rows))
        self.wants_gradient = hidden.requires_grad
        labels = head.draft_ids(slots.labels)
        self.covered, self.labels = (labels >= 0).float(), labels.clamp(min=0)[:, None]

        self._head, self.buffers = head, Buffers(min(max_rows, len(hidden)))
        self._inputs = [hidden, *(correction[:2] if correction else ())]
        dtype = product_dtype(hidden)
        operands = (part.detach().to(dtype) for part in (head.weight, *self._inputs))
        self._weight, self._hidden, *self._correction = operands
        self._gradients = [torch.zeros_like(part, dtype=torch.float32) for part in self._inputs if self.wants_gradient]

    def new_scores(self) -> RowScores:
        zeros = torch.zeros(len(self._hidden), dtype=torch.float32, device=self._hidden.device)
        return RowScores(zeros, zeros.long(), zeros.clone())

    def base_logits(self, rows: slice) -> Tensor:
        return self.buffers.product("base", self._hidden[rows], self._weight)

    def correction(self, rows: slice) -> Tensor:
        features, weight = self._correction
        return self.buffers.product("correction", features[rows], weight)

    def rows_of(self, table: Tensor, rows: Tensor, name: str) -> Tensor:
        return torch.index_select(table, 0, rows, out=self.buffers.like(name, table[0].expand(len(rows), -1)))

    def teacher_logits(self, teacher: Tensor) -> Tensor:
        """[sources, target vocabulary]: once per position, however many slots share it."""
        weight = self._head.target.weight.to(self._weight.dtype)
        return self._head.target.finish_(self.buffers.product("teacher", teacher.to(weight.dtype), weight))

    def teacher_probs(self, logits: Tensor, source_of: Tensor, rows: slice, scores: RowScores) -> Tensor:
        """[sources, draft vocabulary] in float32."""
        probs = logits.float()
        predictions = argmax(torch.softmax(probs, dim=1, out=probs))
        scores.prediction[rows] = predictions[source_of, 0]
        scores.top_prob[rows] = probs.gather(1, predictions)[source_of, 0]
        if self._head.tokens is None:
            return probs
        inside = probs.index_select(1, self._head.tokens)
        scores.loss[rows] = (1 - inside.sum(dim=1))[source_of]  # where q is 0, |q - p| is p
        return inside

    def softmax(self, z: Tensor, span: slice, scores: RowScores) -> Tensor:
        """In place. Records the rows' scores."""
        self.record(scores, span, softmax_(z, self.labels[span]))
        return z

    def record(self, scores: RowScores, span: slice, found: RowScores) -> None:
        tokens = self._head.tokens
        scores.loss[span], scores.top_prob[span] = found.loss * self.covered[span], found.top_prob
        scores.prediction[span] = found.prediction if tokens is None else tokens[found.prediction]

    def cross_entropy(self, logits: Tensor, span: slice, scores: RowScores, weights: Tensor) -> None:
        """Scores a tile, and overwrites it with the gradient of its CE. `weights` are 0 outside the vocabulary."""
        q = self.softmax(logits.float(), span, scores)
        if self.wants_gradient:
            scale = weights[span, None]
            q.scatter_add_(1, self.labels[span], torch.full_like(scale, -1))
            torch.mul(q, scale, out=logits)

    def distil(
        self, logits: Tensor, q: Tensor, p: Tensor, span: slice, ce_weights: Tensor, l1_weights: Tensor
    ) -> Tensor:
        """Returns a tile's L1 distances, and overwrites its logits with their gradient. It uses up q and p."""
        difference = torch.sub(q, p, out=p)
        distance = torch.abs(difference, out=self.buffers.like("distance", q)).sum(dim=1)
        if self.wants_gradient:
            ce_scale, l1_scale = ce_weights[span, None], l1_weights[span, None]
            signed = difference.sign_().mul_(q)
            q.mul_(ce_scale - l1_scale * signed.sum(dim=1, keepdim=True))
            q.scatter_add_(1, self.labels[span], -ce_scale)
            torch.addcmul(q, signed, l1_scale, out=logits)
        return distance

    def backward_hidden(self, rows: slice, logit_gradient: Tensor) -> None:
        if self.wants_gradient:
            add_product(self._gradients[0][rows], logit_gradient, self._weight)

    def backward_correction(self, rows: slice, logit_gradient: Tensor) -> None:
        if self.wants_gradient:
            features, weight = self._correction
            add_product(self._gradients[1][rows], logit_gradient, weight)
            add_product(self._gradients[2], logit_gradient.T, features[rows])

    def attach(self, value: Tensor) -> Tensor:
        return with_gradients(value, self._gradients, self._inputs) if self.wants_gradient else value


def _within(rows: slice, tile: slice) -> slice:
    return slice(rows.start + tile.start, rows.start + tile.stop)
