"""Domino: a GRU reads the tokens sampled so far in the block and corrects the backbone's logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from harness.engine.loss import Output, Step
from harness.losses.draft.architecture import Architecture, GruHeadSpec
from harness.losses.draft.batch import DraftBatch
from harness.losses.draft.blocks import token_metrics
from harness.losses.draft.layers import initialise_normal
from harness.losses.draft.logits import Correction
from harness.losses.draft.model import BlockDraft
from harness.losses.draft.probes import HeadInputs
from harness.losses.draft.proposal import Proposal
from harness.losses.draft.vocabulary import VocabularyHead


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


class Domino(BlockDraft):
    def __init__(self, architecture: Architecture, lambda_base: float = 0.0, lambda_base_decay: float = 1.0) -> None:
        super().__init__(architecture)
        head = architecture.head
        assert isinstance(head, GruHeadSpec)
        self.lambda_base, self.lambda_base_decay, self.pure_prefix = lambda_base, lambda_base_decay, head.pure_prefix
        self.prefix_gru = Gru(architecture.hidden_size, head.state_size)
        self.embed_proj = nn.Sequential(
            nn.Linear(architecture.hidden_size + head.state_size, head.rank, bias=False),
            nn.SiLU(),
            nn.Linear(head.rank, architecture.output_size, bias=False),
        )

    def initialise(self) -> None:
        super().initialise()
        initialise_normal(self.embed_proj)

    def objective(self, batch: DraftBatch) -> Output:
        shape, blocks = self.architecture, batch.blocks
        idle = 1 - shape.shift  # without a shift, slot 0 predicts nothing and reads nothing
        states = pad(self.prefix_gru(batch.embedding[batch.previous[:, idle:]])[0], (0, 0, idle, 0))
        depths = torch.arange(shape.block_size, device=states.device) + shape.shift
        features = self.embed_proj[:2](torch.cat([batch.hidden, states], dim=-1)) * (depths > self.pure_prefix)[:, None]
        correction = Correction(batch.at_slots(features), self.embed_proj.get_parameter("2.weight"))
        final, base = batch.head.mixed(
            batch.at_slots(batch.hidden), correction, batch.teacher, blocks.slots, self.base_share(batch.step)
        )
        base_metrics = {f"base_{name}": ratio for name, ratio in token_metrics(base, blocks).items()}
        return Output({"tokens": final.loss}, batch.metrics(final) | base_metrics)

    def base_share(self, step: Step) -> float:
        """The weight of the backbone's own loss. It is 0 in evaluation, so that held-out losses are comparable."""
        if not step.training:
            return 0.0
        fade_steps = max(1, math.floor(self.lambda_base_decay * step.total))
        return self.lambda_base * (1 - min(1, (step.number - 1) / fade_steps))

    def propose(self, hidden: Tensor, proposal: Proposal) -> None:
        state = None
        for depth, logits in enumerate(proposal.logits(hidden).unbind(1), start=1):
            _, state = self.prefix_gru(proposal.embedding[proposal.previous[:, None]], state)
            correction = (
                self.embed_proj(torch.cat([hidden[:, depth - 1], state], dim=-1)) if depth > self.pure_prefix else 0
            )
            proposal.draw(logits + correction)

    def probe_head(self, head: VocabularyHead, given: HeadInputs) -> Sequence[Tensor]:
        final, base = head.mixed(given.hidden, given.correction, given.teacher, given.slots, base_share=0.25)
        return final.loss, final.scores.loss, base.loss
