"""Runs the draft for one sequence, with its own KV cache."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from harness.distributed.tensors import autocast
from harness.generation.cache import LayerCache
from harness.generation.sampling import draw, most_likely, softmax_at
from harness.losses.draft.architecture import GruHeadSpec, MarkovHeadSpec
from harness.losses.draft.attention import KeysValues
from harness.losses.draft.model import DraftModel


class TargetWeights(NamedTuple):
    """What a draft takes from its target."""

    embedding: Tensor  # [vocabulary, hidden]
    output: Tensor  # [draft vocabulary, hidden]
    tokens: Tensor  # [draft vocabulary]: the target's id of each

    @classmethod
    def for_draft(cls, draft: DraftModel, embedding: Tensor, output: Tensor) -> "TargetWeights":
        if (tokens := draft.tokens) is None:
            return cls(embedding, output, torch.arange(len(output), device=output.device))
        return cls(embedding, output[tokens], tokens)


class Proposal(NamedTuple):
    tokens: list[int]  # by depth, from 1
    probs: Tensor | None  # [depths, vocabulary]: what each was drawn from; None if greedy
    confidence_logits: list[float]  # DSpark's; a depth's does not depend on the token drawn there


class Proposer:
    def __init__(self, draft: DraftModel, target: TargetWeights, capacity: int) -> None:
        self._draft, self._target, self._shape = draft, target, draft.architecture
        self._caches = [LayerCache(1, capacity + self._shape.block_size) for _ in draft.layers]

    def propose(
        self, features: Tensor, anchor: int, depths: int, temperature: float, rng: np.random.Generator
    ) -> Proposal:
        """`features` covers the positions since the last call, up to but excluding the anchor."""
        device, dtype = features.device, self._target.output.dtype
        with autocast(device, dtype):
            tokens = [torch.tensor(anchor, device=device)]
            hidden = self._block(features, tokens[0])[1 - self._shape.shift :][:depths]
            state, probs = None, []
            for depth, logits in enumerate(linear(hidden, self._target.output), start=1):
                feature, state = self._head_feature(depth, hidden[depth - 1], tokens[-1], state)
                corrected = logits if feature is None else logits + linear(feature, self._draft.correction_weight)
                if temperature:
                    probs.append(softmax_at(corrected, temperature))
                choice = draw(probs[-1], rng.random()) if temperature else most_likely(corrected)
                tokens.append(self._target.tokens.index_select(0, choice[None])[0])
            chain = torch.stack(tokens)
            confidence = self._confidence(hidden, chain[:-1])
        return Proposal(chain[1:].tolist(), self._over_all_tokens(torch.stack(probs)) if probs else None, confidence)

    def _block(self, features: Tensor, anchor: Tensor) -> Tensor:
        seen = self._caches[0].length
        positions = torch.arange(seen, seen + len(features) + 1, device=features.device)
        embedding = self._target.embedding
        return self._draft(features, positions[:-1], anchor[None], positions[-1:], embedding, self._attend)[0]

    def _attend(self, layer: int, queries: Tensor, context: KeysValues, own: KeysValues) -> Tensor:
        """All that is cached lies before the anchor, so nothing is masked."""
        cache, dtype = self._caches[layer], own.values.dtype
        new_keys, new_values = (torch.cat(parts, dim=1).to(dtype)[None] for parts in zip(context, own, strict=True))
        keys, values = cache.update(new_keys, new_values)
        cache.length -= self._shape.block_size  # drop the block's own keys and values
        return scaled_dot_product_attention(queries.to(dtype)[None], keys, values, enable_gqa=True)[0]

    def _head_feature(
        self, depth: int, hidden: Tensor, previous: Tensor, state: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The features that correct this depth's logits, if any, and the head's next state."""
        draft, head = self._draft, self._shape.head
        if isinstance(head, MarkovHeadSpec):
            embedded = draft.markov_head.markov_w1(previous)
            return draft.markov_head.advance(hidden, embedded, torch.zeros_like(embedded) if state is None else state)
        if isinstance(head, GruHeadSpec):
            output, state = draft.prefix_gru(self._target.embedding[previous.view(1, 1)], state)
            return draft.gru_feature(hidden, output[0, 0]) if depth > head.pure_prefix else None, state
        return None, None

    def _confidence(self, hidden: Tensor, previous: Tensor) -> list[float]:
        if not isinstance(self._shape.head, MarkovHeadSpec):
            return []
        return self._draft.confidence_head(hidden, self._draft.markov_head.markov_w1(previous)).tolist()

    def _over_all_tokens(self, probs: Tensor) -> Tensor:
        if self._shape.draft_vocab_size is None:
            return probs
        spread = probs.new_zeros(len(probs), self._shape.vocab_size)
        return spread.scatter_(1, self._target.tokens.expand_as(probs), probs)
