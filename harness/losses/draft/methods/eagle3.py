"""EAGLE-3: one Llama layer that reads a state and the token after it, and then its own output, step by step.

A chain is a block whose slots are computed one at a time. Its training-time test feeds the true tokens. Only the
first step's keys and values are needed at every position, so all else runs on the anchors alone.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from harness.engine.loss import Output
from harness.losses.chunks import product_dtype
from harness.losses.draft.architecture import Architecture, Eagle3Spec
from harness.losses.draft.attention import KeysValues
from harness.losses.draft.batch import DraftBatch
from harness.losses.draft.blocks import adjacent_targets_after_first
from harness.losses.draft.layers import MLP, Attention, RMSNorm, Rope, recomputed
from harness.losses.draft.model import BackboneInputs, Draft
from harness.losses.draft.proposal import Proposal


class Eagle3Layer(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        hidden, eps = architecture.hidden_size, architecture.rms_norm_eps
        self.input_layernorm, self.hidden_norm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.self_attn = Attention(architecture, 2 * hidden, qk_norm=False)
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        self.mlp = MLP(architecture)

    def read(self, embedded: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input, and the normed state."""
        normed = recomputed(self.hidden_norm, state)
        return torch.cat([recomputed(self.input_layernorm, embedded), normed], dim=-1).to(product_dtype(state)), normed

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        state = residual + self.self_attn.output(attended)
        return state + self.mlp(recomputed(self.post_attention_layernorm, state).to(product_dtype(state)))


class Eagle3(Draft):
    eligible = staticmethod(adjacent_targets_after_first)

    def __init__(self, architecture: Architecture, train_lm_head: bool = False) -> None:
        super().__init__(architecture)
        assert isinstance(architecture.head, Eagle3Spec)
        self.switches, taps = architecture.head, len(architecture.target_layer_ids)
        hidden, eps = architecture.hidden_size, architecture.rms_norm_eps
        self.input_norm = RMSNorm(taps * hidden, eps) if self.switches.norm_before_fc else None
        self.fc_norm = nn.ModuleList(RMSNorm(hidden, eps) for _ in range(taps)) if self.switches.fc_norm else None
        self.fc = nn.Linear(taps * hidden, hidden, bias=False)
        self.midlayer = Eagle3Layer(architecture)
        self.norm = RMSNorm(hidden, eps)
        self.lm_head = nn.Linear(hidden, architecture.output_size, bias=False).requires_grad_(train_lm_head)

    @property
    def own_output(self) -> Tensor:
        return self.lm_head.weight

    def decoder_layers(self) -> list[nn.Module]:
        return [self.midlayer]

    def shard_units(self) -> list[nn.Module]:
        """Every step needs the one layer, so it is gathered once, with the rest."""
        return []

    def forward(self, inputs: BackboneInputs, previous: Tensor) -> Tensor:
        return torch.stack(list(self._chain(inputs, previous.shape[1], lambda step: previous[:, step])), dim=1)

    def objective(self, batch: DraftBatch) -> Output:
        hidden, slots = batch.at_slots(batch.hidden), batch.blocks.slots
        scored = batch.head.score(hidden, batch.teacher, slots, batch.weights, output=self.lm_head.weight)
        return Output({"tokens": scored.loss}, batch.metrics(scored))

    def decode(self, inputs: BackboneInputs, proposal: Proposal) -> None:
        for hidden in self._chain(inputs, proposal.depths, lambda _: proposal.previous):
            proposal.draw(self.lm_head(hidden))

    def _chain(self, inputs: BackboneInputs, steps: int, tokens_at: Callable[[int], Tensor]) -> Iterator[Tensor]:
        """Yields each step's input of the output layer, [blocks, hidden]."""
        shape, layer, attention = self.architecture, self.midlayer, self.midlayer.self_attn
        states = self._fuse(inputs.features)
        rows, _ = layer.read(embedding(inputs.next_tokens, inputs.embedding), states)
        context = attention.keys_values(rows, Rope.at(inputs.positions, shape))
        state, own = states.index_select(0, inputs.last_rows), []
        for step in range(steps):
            rope = Rope.at(inputs.anchor_positions - 1 + step, shape)
            rows, normed = layer.read(embedding(tokens_at(step), inputs.embedding), state)
            own.append(attention.keys_values(rows, rope))
            so_far = KeysValues(*(torch.stack(parts, dim=2).flatten(1, 2) for parts in zip(*own, strict=True)))
            attended = inputs.attend(0, attention.queries(rows, rope), context, so_far)
            state = layer.finish(normed if self.switches.norm_before_residual else state, attended)
            yield (output := self.norm(state))
            state = output if self.switches.norm_output else state

    def _fuse(self, features: Tensor) -> Tensor:
        if self.input_norm:
            features = recomputed(self.input_norm, features)
        if self.fc_norm:
            taps = zip(self.fc_norm, features.chunk(len(self.fc_norm), dim=-1), strict=True)
            features = torch.cat([recomputed(norm, tap) for norm, tap in taps], dim=-1)
        return self.fc(features).float()
