"""A draft's logits, one chunk at a time, with their gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from harness.losses.chunks import (
    Buffers,
    RowScores,
    add_product,
    argmax,
    chunks,
    product_dtype,
    softmax_,
    with_gradients,
)
from harness.models.head import OutputHead


class Correction(NamedTuple):
    """A trainable low-rank addition B f to the logits."""

    features: Tensor  # f: [slots, rank], or [sources, rank] if `per_source`
    weight: Tensor  # B: [draft vocabulary, rank]
    per_source: bool = False


class ChunkedLogits:
    """The state of one call: operands in the matmul dtype, reused buffers, and accumulated gradients."""

    def __init__(
        self,
        hidden: Tensor,
        output: Tensor,  # W: [draft vocabulary, hidden]; it gets a gradient if it is trainable
        correction: Correction | None,
        labels: Tensor,  # draft ids, negative outside the vocabulary
        tokens: Tensor | None,
        max_rows: int,
    ) -> None:
        self.chunks = list(chunks(len(hidden), max_rows))
        self.covered, self.labels = (labels >= 0).float(), labels.clamp(min=0)[:, None]

        self._tokens, self.buffers = tokens, Buffers(min(max_rows, len(hidden)))
        self._inputs, self._trains_output = [hidden, *(correction[:2] if correction else ())], output.requires_grad
        dtype = product_dtype(hidden)
        self._weight, self._hidden, *self._correction = (part.detach().to(dtype) for part in (output, *self._inputs))
        self._inputs += [output] * self._trains_output
        self.wants_gradient = torch.is_grad_enabled() and any(part.requires_grad for part in self._inputs)
        self._gradients = [torch.zeros_like(part, dtype=torch.float32) for part in self._inputs if self.wants_gradient]

    def new_scores(self) -> RowScores:
        zeros = torch.zeros(len(self._hidden), dtype=torch.float32, device=self._hidden.device)
        return RowScores(zeros, zeros.long(), zeros.clone())

    def base_logits(self, rows: slice) -> Tensor:
        return self.buffers.product("base", self._hidden[rows], self._weight)

    def corrected_logits(self, rows: slice) -> Tensor:
        logits = self.base_logits(rows)
        return logits.addmm_(self._correction[0][rows], self._correction[1].T) if self._correction else logits

    def correction(self, rows: slice) -> Tensor:
        features, weight = self._correction
        return self.buffers.product("correction", features[rows], weight)

    def rows_of(self, table: Tensor, rows: Tensor, name: str) -> Tensor:
        return torch.index_select(table, 0, rows, out=self.buffers.like(name, table[0].expand(len(rows), -1)))

    def teacher_logits(self, teacher: Tensor, head: OutputHead) -> Tensor:
        """[sources, the head's vocabulary]: once per position, however many slots share it."""
        weight = head.weight.to(self._weight.dtype)
        return head.finish_(self.buffers.product("teacher", teacher.to(weight.dtype), weight))

    def teacher_probs(self, logits: Tensor, source_of: Tensor, rows: slice, scores: RowScores) -> Tensor:
        """[sources, draft vocabulary] in float32."""
        probs = logits.float()
        predictions = argmax(torch.softmax(probs, dim=1, out=probs))
        scores.prediction[rows] = predictions[source_of, 0]
        scores.top_prob[rows] = probs.gather(1, predictions)[source_of, 0]
        if self._tokens is None:
            return probs
        inside = probs.index_select(1, self._tokens)
        scores.loss[rows] = (1 - inside.sum(dim=1))[source_of]  # where q is 0, |q - p| is p
        return inside

    def softmax(self, z: Tensor, span: slice, scores: RowScores) -> Tensor:
        """In place. Records the rows' scores."""
        self.record(scores, span, softmax_(z, self.labels[span]))
        return z

    def record(self, scores: RowScores, span: slice, found: RowScores) -> None:
        scores.loss[span], scores.top_prob[span] = found.loss * self.covered[span], found.top_prob
        scores.prediction[span] = self.target_ids(found.prediction)

    def target_ids(self, draft_ids: Tensor) -> Tensor:
        return draft_ids if self._tokens is None else self._tokens[draft_ids]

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
            if self._trains_output:
                add_product(self._gradients[-1], logit_gradient.T, self._hidden[rows])

    def backward_correction(self, rows: slice, logit_gradient: Tensor) -> None:
        if self.wants_gradient and self._correction:
            features, weight = self._correction
            add_product(self._gradients[1][rows], logit_gradient, weight)
            add_product(self._gradients[2], logit_gradient.T, features[rows])

    def attach(self, value: Tensor) -> Tensor:
        return with_gradients(value, self._gradients, self._inputs) if self.wants_gradient else value
