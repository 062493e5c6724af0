"""The vocabulary-sized part of a draft's loss, with its gradient formed in the forward pass.

With logits z = W h + B f, draft law q = softmax(z) and teacher p, a slot of weight w adds

    w (a CE + b L1),   CE = -log q[label],   L1 = sum |q - p|,

whose gradient in z is w (a (q - onehot) + b q (s - <s, q>)), with s = sign(q - p). That gradient overwrites the
logits and is multiplied back onto h, f and B at once, so nothing of size slots x vocabulary outlives its chunk.
The plain version of all this is `tests/losses/draft/reference.py`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.losses.chunks import add_product, chunk_rows, chunks, product_dtype, tiles
from harness.losses.draft.blocks import Slots


class Correction(NamedTuple):
    """A trainable low-rank addition B f to the logits."""

    features: Tensor  # f: [sources, rank] if `per_source`, else [slots, rank]
    weight: Tensor  # B: [vocabulary, rank]
    per_source: bool


class Scores(NamedTuple):
    """One value per slot, without gradient."""

    ce: Tensor
    guess: Tensor  # the draft's most likely token
    top_prob: Tensor
    l1: Tensor
    teacher_guess: Tensor
    teacher_top_prob: Tensor


@dataclass(frozen=True)
class VocabularyHead:
    weight: Tensor  # W: [vocabulary, hidden], frozen
    ce_weight: float
    l1_weight: float
    chunk_size: int | None

    def __call__(self, hidden: Tensor, correction: Correction, teacher: Tensor, slots: Slots) -> tuple[Tensor, Scores]:
        """The weighted sum over slots. `hidden` is [slots, hidden]; `teacher` is [sources, hidden]."""
        with torch.no_grad():
            wants_gradient = hidden.requires_grad
            work = _Pass(self, hidden, correction, teacher, slots, wants_gradient)
            with torch.autocast(hidden.device.type, enabled=False):
                for rows in chunks(len(hidden), work.chunk_rows):
                    work.run_chunk(rows)
            scores = work.scores
            total = (slots.weights * (self.ce_weight * scores.ce + self.l1_weight * scores.l1)).sum()
        if wants_gradient:
            total = _WithGradients.apply(total, work.gradients, hidden, correction.features, correction.weight)
        return total, scores


class _WithGradients(torch.autograd.Function):
    """Ties a value to gradients that are known already. The weights are inputs, so DDP and FSDP see them."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.__dict__.pop("gradients")  # scaled in place, so a second backward must fail
        return None, None, *(gradient.mul_(upstream) for gradient in gradients)


class _Pass:
    """One call's inputs in the dtype of the products, its reused buffers, and its results so far."""

    def __init__(
        self,
        head: VocabularyHead,
        hidden: Tensor,
        correction: Correction,
        teacher: Tensor,
        slots: Slots,
        wants_gradient: bool,
    ) -> None:
        self.head, self.slots, self.per_source = head, slots, correction.per_source
        self.chunk_rows = chunk_rows(head.chunk_size, head.weight)
        self.dtype = product_dtype(hidden)
        self.hidden, self.teacher, self.weight, self.features, self.correction_weight = (
            tensor.to(self.dtype) for tensor in (hidden, teacher, head.weight, correction.features, correction.weight)
        )
        trainable = (hidden, correction.features, correction.weight) if wants_gradient else ()
        self.gradients = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in trainable]
        kinds = (torch.int64 if name.endswith("guess") else torch.float32 for name in Scores._fields)
        self.scores = Scores(*(hidden.new_empty(len(hidden), dtype=kind) for kind in kinds))
        self._buffers: dict[str, Tensor] = {}

    def run_chunk(self, rows: slice) -> None:
        on_host = self.slots.source_of_on_host
        sources = slice(int(on_host[rows.start]), int(on_host[rows.stop - 1]) + 1)
        source_of = self.slots.source_of[rows] - sources.start
        teacher = self._teacher_laws(sources, rows, source_of)

        logits = self._product("logits", self.hidden[rows], self.weight)
        feature_rows = sources if self.per_source else rows
        if self.per_source:
            correction = self._product("correction", self.features[sources], self.correction_weight)
        else:
            logits.addmm_(self.features[rows], self.correction_weight.T)

        for tile in tiles(logits):
            z = logits[tile].float()
            if self.per_source:
                z += correction.index_select(0, source_of[tile])
            place = slice(rows.start + tile.start, rows.start + tile.stop)
            self._score_tile(z, teacher.index_select(0, source_of[tile]), place, logits[tile])

        if self.gradients:
            hidden_gradient, feature_gradient, weight_gradient = self.gradients
            hidden_gradient[rows] = logits @ self.weight
            pooled = correction.zero_().index_add_(0, source_of, logits) if self.per_source else logits
            add_product(feature_gradient[feature_rows], pooled, self.correction_weight)
            add_product(weight_gradient, pooled.T, self.features[feature_rows])

    def _teacher_laws(self, sources: slice, rows: slice, source_of: Tensor) -> Tensor:
        """[sources, vocabulary] in float32: once per position, however many slots share it."""
        laws = self._product("teacher", self.teacher[sources], self.weight).float()
        tops = []
        for tile in tiles(laws):
            laws[tile] = laws[tile].softmax(dim=1)
            tops.append(laws[tile].max(dim=1))
        self.scores.teacher_top_prob[rows] = torch.cat([top.values for top in tops])[source_of]
        self.scores.teacher_guess[rows] = torch.cat([top.indices for top in tops])[source_of]
        return laws

    def _score_tile(self, z: Tensor, p: Tensor, place: slice, gradient_out: Tensor) -> None:
        """Overwrites `p`. `gradient_out` may be the memory of `z`."""
        scores, labels = self.scores, self.slots.labels[place, None]
        top, guess = z.max(dim=1, keepdim=True)
        q = z.softmax(dim=1)
        top_prob = q.gather(1, guess)
        scores.ce[place] = (top - z.gather(1, labels) - top_prob.log())[:, 0]  # q[label] itself may underflow
        scores.guess[place], scores.top_prob[place] = guess[:, 0], top_prob[:, 0]
        difference = torch.sub(q, p, out=p)
        scores.l1[place] = torch.abs(difference, out=z).sum(dim=1)
        if not self.gradients:
            return
        weights = self.slots.weights[place, None]
        ce_scale, l1_scale = self.head.ce_weight * weights, self.head.l1_weight * weights
        signed = difference.sign_().mul_(q)
        q.mul_(ce_scale - l1_scale * signed.sum(dim=1, keepdim=True)).scatter_add_(1, labels, -ce_scale)
        torch.addcmul(q, signed, l1_scale, out=gradient_out)

    def _product(self, name: str, rows: Tensor, weight: Tensor) -> Tensor:
        """rows @ weight.T, in a buffer that later chunks reuse: fresh pages of this size are slow on a CPU."""
        if name not in self._buffers:
            self._buffers[name] = rows.new_empty(min(self.chunk_rows, len(self.hidden)), len(weight))
        return torch.mm(rows, weight.T, out=self._buffers[name][: len(rows)])
