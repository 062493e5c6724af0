"""What a draft method is: a network, its objective, and how it proposes. Servers load the tensors by their names."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from harness.data.batch import TextBatch
from harness.engine.loss import Output
from harness.losses.draft.architecture import Architecture
from harness.losses.draft.attention import Attend
from harness.losses.draft.batch import DraftBatch
from harness.losses.draft.blocks import Blocks, adjacent_targets
from harness.losses.draft.layers import Layer, RMSNorm, Rope, initialise_normal
from harness.losses.draft.probes import HeadInputs
from harness.losses.draft.proposal import Proposal
from harness.losses.draft.vocabulary import VocabularyHead


class BackboneInputs(NamedTuple):
    """The same in training and in decoding. In decoding, the rows are only those that `attend` has not yet cached."""

    features: Tensor  # [rows, target layers x hidden]
    positions: Tensor  # [rows], within their documents
    next_tokens: Tensor  # [rows]: the token after each
    anchor_tokens: Tensor  # [blocks]
    anchor_positions: Tensor  # [blocks]
    last_rows: Tensor  # [blocks]: the row before each anchor
    embedding: Tensor  # the target's, [vocabulary, hidden]
    attend: Attend


class Draft(nn.Module):
    """It has no embedding: it uses the target's, which is frozen."""

    terms: ClassVar[tuple[str, ...]] = ("tokens",)
    needs_teacher: ClassVar[bool] = False  # whether the objective reads the target's distribution under any row loss
    stop_at_non_target: ClassVar[bool] = False  # whether the first non-target label ends the supervision of its block
    predicts_acceptance: ClassVar[bool] = False  # whether `propose` gives a confidence with each token
    eligible = staticmethod(adjacent_targets)

    fc: nn.Linear
    d2t: Tensor  # with a draft vocabulary: target id = draft id + d2t[draft id]

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        if architecture.draft_vocab_size is not None:
            self.register_buffer("d2t", torch.zeros(architecture.draft_vocab_size, dtype=torch.int64))

    @property
    def tokens(self) -> Tensor | None:
        """The target id of each token in the draft vocabulary, increasing; None with the full vocabulary."""
        if self.architecture.draft_vocab_size is None:
            return None
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def set_vocabulary(self, tokens: Tensor) -> None:
        self.d2t.copy_(tokens - torch.arange(len(tokens), device=tokens.device))

    @property
    def own_output(self) -> Tensor | None:
        """An output matrix that it uses in place of the target's, and that starts as the target's rows."""
        return None

    def decoder_layers(self) -> list[nn.Module]:
        raise NotImplementedError

    def shard_units(self) -> list[nn.Module]:
        return self.decoder_layers()

    def initialise(self) -> None:
        """For a new draft. Other modules than these keep the values that they were built with."""
        initialise_normal(self.fc, *self.decoder_layers())

    def forward(self, inputs: BackboneInputs, previous: Tensor) -> Tensor:
        """Every slot's hidden state, [blocks, block size, hidden], given the true token before each slot's label."""
        raise NotImplementedError

    def objective(self, batch: DraftBatch) -> Output:
        """Sums over the slots, with the names in `terms`."""
        return batch.token_loss(batch.at_slots(batch.hidden))

    def denominator(self, batch: TextBatch, blocks: Blocks) -> float:
        return float(blocks.slots.weights.sum(dtype=torch.float64))

    def decode(self, inputs: BackboneInputs, proposal: Proposal) -> None:
        """One round, with one block for each sequence."""
        raise NotImplementedError

    def probe_head(self, head: VocabularyHead, given: HeadInputs) -> Sequence[Tensor]:
        """Calls the head as the objective does. Returns the loss first, and then any scores."""
        scored = head.score(given.hidden, given.teacher, given.slots, given.slots.weights)
        return scored.loss, scored.scores.loss


class BlockDraft(Draft):
    """DFlash: one pass over an anchor and mask tokens predicts a whole block. A subclass adds a head."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        hidden = architecture.hidden_size
        self.fc = nn.Linear(len(architecture.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = RMSNorm(hidden, architecture.rms_norm_eps)
        self.layers = nn.ModuleList(Layer(architecture, number) for number in range(architecture.num_layers))
        self.norm = RMSNorm(hidden, architecture.rms_norm_eps)

    def decoder_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def forward(self, inputs: BackboneInputs, previous: Tensor | None = None) -> Tensor:
        shape = self.architecture
        offsets = torch.arange(shape.block_size, device=inputs.features.device)
        tokens = torch.where(offsets == 0, inputs.anchor_tokens[:, None], shape.mask_token_id)
        slots = embedding(tokens.flatten(), inputs.embedding).float()
        slot_rope = Rope.at((inputs.anchor_positions[:, None] + offsets).flatten(), shape)
        context, context_rope = self.hidden_norm(self.fc(inputs.features)), Rope.at(inputs.positions, shape)
        for layer in self.layers:
            slots = layer(slots, slot_rope, context, context_rope, inputs.attend)
        return self.norm(slots).unflatten(0, (-1, shape.block_size))

    def decode(self, inputs: BackboneInputs, proposal: Proposal) -> None:
        self.propose(self(inputs)[:, 1 - self.architecture.shift :][:, : proposal.depths], proposal)

    def propose(self, hidden: Tensor, proposal: Proposal) -> None:
        """Draws a token for each depth of `hidden`, [sequences, depths, hidden]."""
        for logits in proposal.logits(hidden).unbind(1):
            proposal.draw(logits)
