"""The small heads that let a slot depend on the tokens drawn before it in its block."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from harness.losses.draft.architecture import Architecture, MarkovHeadSpec


class MarkovHead(nn.Module):
    """DSpark's low-rank correction to the logits: `markov_w2` of a feature of the previous token."""

    def __init__(self, architecture: Architecture, spec: MarkovHeadSpec) -> None:
        super().__init__()
        self.kind = spec.kind
        self.markov_w1 = nn.Embedding(architecture.vocab_size, spec.rank)
        self.markov_w2 = nn.Linear(spec.rank, architecture.output_size, bias=False)
        if spec.kind == "gated":
            self.gate_proj = nn.Linear(architecture.hidden_size + spec.rank, spec.rank)
        if spec.kind == "rnn":
            self.joint_proj = nn.Linear(architecture.hidden_size + 2 * spec.rank, 3 * spec.rank)

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        """The features of whole blocks, [blocks, block size, rank], given `markov_w1` of the previous tokens."""
        if self.kind != "rnn":
            return self.advance(hidden, embedded, embedded)[0]
        state, features = torch.zeros_like(embedded[:, 0]), []
        for slot_hidden, slot_embedded in zip(hidden.unbind(1), embedded.unbind(1), strict=True):
            feature, state = self.advance(slot_hidden, slot_embedded, state)
            features.append(feature)
        return torch.stack(features, dim=1)

    def advance(self, hidden: Tensor, embedded: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One slot's feature and the next state. Only `rnn` reads the state, which starts a block at 0."""
        if self.kind == "vanilla":
            return embedded, state
        if self.kind == "gated":
            return self.gate_proj(torch.cat([hidden, embedded], dim=-1)).sigmoid() * embedded, state
        keep, candidate, output = self.joint_proj(torch.cat([state, embedded, hidden], dim=-1)).chunk(3, dim=-1)
        return output.tanh(), keep.sigmoid() * state + (1 - keep.sigmoid()) * candidate.tanh()


class ConfidenceHead(nn.Module):
    """Predicts, as a logit, the probability that the target accepts a slot's proposal."""

    def __init__(self, architecture: Architecture, spec: MarkovHeadSpec) -> None:
        super().__init__()
        self.reads_token = spec.feeds_confidence
        self.proj = nn.Linear(architecture.hidden_size + spec.rank * self.reads_token, 1)

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        return self.proj(torch.cat([hidden, embedded], dim=-1) if self.reads_token else hidden)[..., 0].float()


class Gru(nn.Module):
    """`nn.GRU` without biases, with its tensor names and initialisation, in plain operations.

    cuDNN's GRU runs in float16 under any autocast and reallocates its weights, which breaks FSDP. An NPU has no
    bfloat16 GRU.
    """

    def __init__(self, input_size: int, state_size: int) -> None:
        super().__init__()
        bound = state_size**-0.5
        self.weight_ih_l0 = nn.Parameter(torch.empty(3 * state_size, input_size).uniform_(-bound, bound))
        self.weight_hh_l0 = nn.Parameter(torch.empty(3 * state_size, state_size).uniform_(-bound, bound))

    def forward(self, inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The states after each of [blocks, tokens, input size], in float32, and the last one."""
        if state is None:
            state = self.weight_hh_l0.new_zeros(len(inputs), self.weight_hh_l0.shape[1])
        states = []
        for token in linear(inputs, self.weight_ih_l0).float().unbind(1):
            token_reset, token_keep, token_new = token.chunk(3, dim=-1)
            reset, keep, new = linear(state, self.weight_hh_l0).float().chunk(3, dim=-1)
            candidate = (token_new + (token_reset + reset).sigmoid() * new).tanh()
            states.append(state := torch.lerp(candidate, state, (token_keep + keep).sigmoid()))
        return torch.stack(states, dim=1), state
