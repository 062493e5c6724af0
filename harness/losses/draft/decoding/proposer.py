"""Runs the draft for several sequences, with its own KV cache."""

import itertools
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from harness.distributed.tensors import autocast, move
from harness.errors import UserError
from harness.losses.draft.attention import KeysValues, Pattern
from harness.losses.draft.model import BackboneInputs, Draft
from harness.losses.draft.proposal import Proposal, TargetWeights


class ContextRows(NamedTuple):
    """What one sequence has gained since its last round: at least one row, up to but excluding the anchor."""

    sequence: int
    start: int  # the position of the first row
    features: Tensor  # [rows, target layers x hidden]
    next_tokens: list[int]  # after each row, so the last is the anchor


class Proposed(NamedTuple):
    tokens: list[int]  # by depth, from 1
    probs: Tensor | None  # [depths, vocabulary]: what each was drawn from; None if greedy
    confidence_logits: list[float]  # if the draft predicts them

    def to_verify(self, stops: Collection[int], room: int) -> list[int]:
        """Up to the first stop token. Of the `room` left in the answer, the target's own token takes the last place."""
        ends = (depth for depth, token in enumerate(self.tokens, start=1) if token in stops)
        return self.tokens[: min([room - 1, *ends])]


class _Places(NamedTuple):
    """Where a round's rows and blocks go in the cache."""

    row_sequences: Tensor
    row_positions: Tensor
    sequences: Tensor
    anchors: Tensor
    last_anchor: int


class Proposer:
    def __init__(self, draft: Draft, target: TargetWeights, capacity: int, sequences: int = 1) -> None:
        self._draft, self._target, self._shape = draft, target, draft.architecture
        shape, output = draft.architecture, target.output
        size = shape.num_layers, 2, sequences, shape.num_kv_heads, capacity + shape.block_size, shape.head_dim
        self._cache = output.new_zeros(size)

    def propose(
        self, new: Sequence[ContextRows], depths: int, temperature: float = 0.0, rng: np.random.Generator | None = None
    ) -> list[Proposed]:
        """`new` is in the order of its sequences."""
        device, counts = self._cache.device, [len(each.next_tokens) for each in new]
        by_row = [
            (each.sequence, each.start + row, token) for each in new for row, token in enumerate(each.next_tokens)
        ]
        last_rows = [end - 1 for end in itertools.accumulate(counts)]
        (sequences, positions, tokens), last = move((torch.tensor(by_row).T, torch.tensor(last_rows)), device)
        last_anchor = max(by_row[row][1] for row in last_rows) + 1
        places = _Places(sequences, positions, sequences[last], positions[last] + 1, last_anchor)
        features, attend = torch.cat([each.features for each in new]), partial(self._attend, places)
        inputs = BackboneInputs(
            features, positions, tokens, tokens[last], places.anchors, last, self._target.embedding, attend
        )
        proposal = Proposal(self._target, inputs.anchor_tokens, depths, temperature, rng)
        with autocast(device, self._cache.dtype):
            self._draft.decode(inputs, proposal)
        return self._by_sequence(proposal, len(new))

    def _attend(self, places: _Places, layer: int, queries: Tensor, context: KeysValues, own: KeysValues) -> Tensor:
        """A block's own keys and values are stored after its context, where the next round overwrites them."""
        blocks, (cache, dtype) = len(places.anchors), (self._cache[layer], self._cache.dtype)
        pattern = Pattern.of(self._shape, layer, queries.shape[1] // blocks, own.keys.shape[1] // blocks)
        start, end, seen = pattern.ranges(places.anchors, torch.zeros_like(places.anchors))[..., None]
        positions = torch.arange(places.last_anchor + pattern.own, device=queries.device)
        own_positions = end[:, 0] + positions[: pattern.own]
        for store, of_context, of_blocks in zip(cache, context, own, strict=True):
            store[places.row_sequences, :, places.row_positions] = of_context.transpose(0, 1).to(dtype)
            store[places.sequences[:, None], :, own_positions] = (
                of_blocks.transpose(0, 1).unflatten(0, (blocks, -1)).to(dtype)
            )
        keys, values = cache[:, slice(None) if blocks == cache.shape[1] else places.sequences, :, : len(positions)]
        visible = (positions >= start) & (positions < end + seen)
        by_block = queries.unflatten(1, (blocks, -1)).transpose(0, 1).to(dtype)
        attended = scaled_dot_product_attention(by_block, keys, values, visible[:, None], enable_gqa=True)
        return attended.transpose(0, 1).flatten(1, 2)

    def _by_sequence(self, proposal: Proposal, count: int) -> list[Proposed]:
        wanted = proposal.depths, proposal.depths * self._draft.predicts_acceptance
        if (len(proposal.tokens), len(proposal.confidence)) != wanted:
            raise UserError(
                f"{type(self._draft).__name__}.propose drew {len(proposal.tokens)} tokens for {proposal.depths} "
                f"depths, {len(proposal.confidence)} with a confidence. Call `proposal.draw` once for each depth, "
                "with a confidence exactly if the class sets `predicts_acceptance`."
            )
        tokens = torch.stack(proposal.tokens, dim=1).tolist()
        probs = list(torch.stack(proposal.probs, dim=1)) if proposal.probs else [None] * count
        confidence = torch.stack(proposal.confidence, dim=1).tolist() if proposal.confidence else [[]] * count
        return list(map(Proposed, tokens, probs, confidence))
