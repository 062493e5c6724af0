"""The draft network, with the heads that let a slot depend on earlier tokens of its block. Servers load its names."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, pad

from harness.losses.draft.architecture import Architecture, GruHeadSpec, MarkovHeadSpec
from harness.losses.draft.attention import Attend
from harness.losses.draft.layers import Layer, RMSNorm, Rope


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


class DraftModel(nn.Module):
    """It has no embedding or output matrix: it uses the target's, which are frozen."""

    d2t: Tensor  # with a draft vocabulary: target id = draft id + d2t[draft id]

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        hidden, head = architecture.hidden_size, architecture.head
        self.fc = nn.Linear(len(architecture.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = RMSNorm(hidden, architecture.rms_norm_eps)
        self.layers = nn.ModuleList(Layer(architecture, number) for number in range(architecture.num_layers))
        self.norm = RMSNorm(hidden, architecture.rms_norm_eps)
        if isinstance(head, MarkovHeadSpec):
            self.markov_head = MarkovHead(architecture, head)
            self.confidence_head = ConfidenceHead(architecture, head)
        if isinstance(head, GruHeadSpec):
            self.prefix_gru = Gru(hidden, head.state_size)
            self.embed_proj = nn.Sequential(
                nn.Linear(hidden + head.state_size, head.rank, bias=False),
                nn.SiLU(),
                nn.Linear(head.rank, architecture.output_size, bias=False),
            )
        if architecture.draft_vocab_size is not None:
            self.register_buffer("d2t", torch.zeros(architecture.draft_vocab_size, dtype=torch.int64))
        self.apply(_initialise)

    @property
    def tokens(self) -> Tensor | None:
        """The target id of each token in the draft vocabulary, increasing; None with the full vocabulary."""
        if self.architecture.draft_vocab_size is None:
            return None
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def set_vocabulary(self, tokens: Tensor) -> None:
        self.d2t.copy_(tokens - torch.arange(len(tokens), device=tokens.device))

    @property
    def correction_weight(self) -> Tensor:
        """[output size, rank]: turns a head's features into an addition to the logits."""
        is_gru = isinstance(self.architecture.head, GruHeadSpec)
        return self.embed_proj.get_parameter("2.weight") if is_gru else self.markov_head.markov_w2.weight

    def forward(
        self,
        features: Tensor,  # [context rows, target layers x hidden]
        feature_positions: Tensor,  # [context rows]
        anchor_tokens: Tensor,  # [blocks]
        anchor_positions: Tensor,  # [blocks]
        embedding_weight: Tensor,
        attend: Attend,
    ) -> Tensor:
        """The hidden state of every slot, [blocks, block size, hidden]."""
        shape = self.architecture
        offsets = torch.arange(shape.block_size, device=features.device)
        tokens = torch.where(offsets == 0, anchor_tokens[:, None], shape.mask_token_id)
        slots = embedding(tokens.flatten(), embedding_weight).float()
        slot_rope = Rope.at((anchor_positions[:, None] + offsets).flatten(), shape)
        context, context_rope = self.hidden_norm(self.fc(features)), Rope.at(feature_positions, shape)
        for layer in self.layers:
            slots = layer(slots, slot_rope, context, context_rope, attend)
        return self.norm(slots).unflatten(0, (-1, shape.block_size))

    def gru_features(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """Domino's features of whole blocks, [blocks, block size, rank], given the previous tokens' embeddings."""
        shape = self.architecture
        assert isinstance(shape.head, GruHeadSpec)
        idle = 1 - shape.shift  # without a shift, slot 0 predicts nothing and reads nothing
        states = pad(self.prefix_gru(previous[:, idle:])[0], (0, 0, idle, 0))
        depths = torch.arange(shape.block_size, device=hidden.device) + shape.shift
        return self.gru_feature(hidden, states) * (depths > shape.head.pure_prefix)[:, None]

    def gru_feature(self, hidden: Tensor, state: Tensor) -> Tensor:
        return self.embed_proj[:2](torch.cat([hidden, state], dim=-1))


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=0.02)
    if isinstance(module, nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)
