"""The tokens that a draft proposes in one round of decoding."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from harness.distributed.tensors import move
from harness.generation.sampling import draw, most_likely, softmax_at


class TargetWeights(NamedTuple):
    """What a draft takes from its target."""

    embedding: Tensor  # [vocabulary, hidden]
    output: Tensor  # [draft vocabulary, hidden]
    tokens: Tensor  # [draft vocabulary]: the target's id of each

    @classmethod
    def for_tokens(cls, tokens: Tensor | None, embedding: Tensor, output: Tensor) -> "TargetWeights":
        if tokens is None:
            return cls(embedding, output, torch.arange(len(output), device=output.device))
        return cls(embedding, output[tokens], tokens)


class Proposal:
    """A draft calls `draw` once for each depth. What was drawn from is recorded, which keeps sampling lossless."""

    def __init__(
        self, target: TargetWeights, anchors: Tensor, depths: int, temperature: float, rng: np.random.Generator | None
    ) -> None:
        self._target, self._temperature, self._rng = target, temperature, rng
        self.depths, self.embedding = depths, target.embedding
        self.previous = anchors  # [sequences]: the token before the next one to be drawn
        self.tokens: list[Tensor] = []
        self.probs: list[Tensor] = []  # each [sequences, vocabulary]; none if greedy
        self.confidence: list[Tensor] = []

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the draft's vocabulary, with the target's output matrix."""
        return linear(hidden, self._target.output)

    def draw(self, logits: Tensor, *, candidates: Tensor | None = None, confidence: Tensor | None = None) -> None:
        """Chooses the next token of each sequence, from `logits` over the draft's vocabulary or over `candidates`.

        `confidence` is the logit of its acceptance, [sequences]. It must not depend on the token that is drawn.
        """
        tokens = self._target.tokens.expand(len(logits), -1) if candidates is None else self._target.tokens[candidates]
        if self._temperature:
            assert self._rng is not None
            probs, uniform = softmax_at(logits, self._temperature), torch.from_numpy(self._rng.random((len(logits), 1)))
            choice = draw(probs, move(uniform.float(), logits.device))
            self.probs.append(probs.new_zeros(len(probs), len(self.embedding)).scatter_(1, tokens, probs))
        else:
            choice = most_likely(logits)
        self.previous = tokens.gather(1, choice[:, None])[:, 0]
        self.tokens.append(self.previous)
        self.confidence += [] if confidence is None else [confidence]
