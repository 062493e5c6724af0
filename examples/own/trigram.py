"""A draft method of your own: the backbone's logits, corrected from the two tokens before each slot."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from harness.api import Architecture, BlockDraft, Correction, DraftBatch, Output, Proposal


class TrigramDraft(BlockDraft):
    def __init__(self, architecture: Architecture, rank: int) -> None:
        """The head. The backbone, the target and the sampling of anchors are the harness's."""
        super().__init__(architecture)
        self.mix = nn.Linear(3 * architecture.hidden_size, rank)
        self.correct = nn.Linear(rank, architecture.output_size, bias=False)
        nn.init.normal_(self.correct.weight, std=0.02)

    def features(self, hidden: Tensor, last: Tensor, before_last: Tensor) -> Tensor:
        """`last` and `before_last` are embeddings. Within a block, zeros stand before the anchor."""
        return silu(self.mix(torch.cat([hidden, last, before_last], dim=-1)))

    def objective(self, batch: DraftBatch) -> Output:
        """With the true tokens, for all slots of all blocks at once."""
        last = batch.embedding[batch.previous]  # [blocks, block size, hidden]
        idle = 1 - self.architecture.shift  # without a shift, slot 0 proposes nothing
        before_last = pad(last[:, idle:-1], (0, 0, idle + 1, 0))
        features = batch.at_slots(self.features(batch.hidden, last, before_last))
        return batch.token_loss(batch.at_slots(batch.hidden), Correction(features, self.correct.weight))

    def propose(self, hidden: Tensor, proposal: Proposal) -> None:
        """With its own tokens, one depth at a time. `hidden` is [sequences, depths, hidden]."""
        before_last = torch.zeros_like(hidden[:, 0])
        for slot, logits in zip(hidden.unbind(1), proposal.logits(hidden).unbind(1), strict=True):
            last = proposal.embedding[proposal.previous]
            proposal.draw(logits + self.correct(self.features(slot, last, before_last)))
            before_last = last
