"""Speculative decoding, and the plain loop that it is measured against."""

import math
import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from harness.losses.draft.decoding.proposer import Borrowed, Proposal, Proposer
from harness.losses.draft.decoding.sampling import accept_greedy, accept_sampled, choose, law
from harness.losses.draft.decoding.verifier import Verifier
from harness.losses.draft.model import DraftModel
from harness.models.language_model import LanguageModel


@dataclass(frozen=True)
class Policy:
    max_new_tokens: int
    temperature: float = 0.0
    stop_tokens: frozenset[int] = frozenset()
    max_proposals: int | None = None
    threshold: float = 0.0  # proposals from the first with less confidence on are not verified
    calibration: tuple[float, ...] = ()  # what each depth's confidence logit is divided by; 1 beyond its end


@dataclass(frozen=True)
class Round:
    anchor: int  # its position
    proposals: list[int]
    confidence_logits: list[float]
    verified: int
    accepted: int
    committed: int  # the accepted and the target's own token, unless an accepted one was a stop


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]
    seconds: float  # after the first token, which the prompt's pass gives with or without a draft
    rounds: list[Round] = field(default_factory=list)


class Decoder:
    """Takes the draft over: it is moved to the target's device and precision."""

    def __init__(self, draft: DraftModel, target: LanguageModel) -> None:
        self._model = model = target.model
        # Training may have left its packed attention switched on.
        model.set_attn_implementation(model.get_correct_attn_implementation(None))
        self._tapped = [target.layers[layer] for layer in draft.architecture.target_layer_ids]
        self.draft = draft.requires_grad_(False).eval().to(model.device)
        for module in draft.modules():
            if isinstance(module, nn.Linear):  # autocast would convert these anew in every round
                module.to(model.dtype)
        self._borrowed = Borrowed.by(draft, model.get_input_embeddings().weight.detach(), target.output_weight.detach())

    @torch.inference_mode()
    def speculate(self, prompt: list[int], policy: Policy, rng: np.random.Generator) -> Decoded:
        end = self._end(prompt, policy)
        verifier, proposer = Verifier(self._model, self._tapped, end), Proposer(self.draft, self._borrowed, end)
        depths = policy.max_proposals or self.draft.architecture.proposals
        logits, taps = verifier.read(prompt, 0, last=1)
        ids, rounds = [*prompt, int(choose(logits[0], policy.temperature, rng.random()))], []
        features, started = torch.cat(taps, dim=-1), time.perf_counter()
        while len(ids) < end and ids[-1] not in policy.stop_tokens:
            anchor = len(ids) - 1  # both caches hold exactly the positions before it
            proposal = proposer.propose(features, ids[-1], depths, policy.temperature, rng)
            offered = _worth_verifying(proposal, policy)[: end - len(ids) - 1]
            logits, taps = verifier.read([ids[-1], *offered], anchor, last=len(offered) + 1)
            if proposal.laws is None:
                accepted, own = accept_greedy(offered, logits)
            else:
                accepted, own = accept_sampled(offered, law(logits, policy.temperature), proposal.laws, rng)
            ids += offered[:accepted]
            if ids[-1] not in policy.stop_tokens:
                ids.append(own)
            features = torch.cat(taps, dim=-1)[: accepted + 1]
            committed = len(ids) - 1 - anchor
            rounds.append(Round(anchor, proposal.tokens, proposal.confidence_logits, len(offered), accepted, committed))
        return Decoded(ids[len(prompt) :], time.perf_counter() - started, rounds)

    @torch.inference_mode()
    def alone(self, prompt: list[int], policy: Policy, rng: np.random.Generator) -> Decoded:
        """The target by itself, with the same cache and sampler, and no taps."""
        end = self._end(prompt, policy)
        verifier = Verifier(self._model, [], end)
        logits, _ = verifier.read(prompt, 0, last=1)
        ids = [*prompt, int(choose(logits[0], policy.temperature, rng.random()))]
        started = time.perf_counter()
        while len(ids) < end and ids[-1] not in policy.stop_tokens:
            logits, _ = verifier.read(ids[-1:], len(ids) - 1, last=1)
            ids.append(int(choose(logits[0], policy.temperature, rng.random())))
        return Decoded(ids[len(prompt) :], time.perf_counter() - started)

    def _end(self, prompt: list[int], policy: Policy) -> int:
        wanted = len(prompt) + policy.max_new_tokens
        return min(wanted, getattr(self._model.config, "max_position_embeddings", wanted))


def _worth_verifying(proposal: Proposal, policy: Policy) -> list[int]:
    """Whether a depth is verified must not depend on its own token or a later one, or sampling would be biased."""
    for depth, token in enumerate(proposal.tokens):
        if policy.threshold:
            scale = policy.calibration[depth] if depth < len(policy.calibration) else 1.0
            if (1 + math.tanh(proposal.confidence_logits[depth] / scale / 2)) / 2 < policy.threshold:  # the sigmoid
                return proposal.tokens[:depth]
        if token in policy.stop_tokens:
            return proposal.tokens[: depth + 1]
    return proposal.tokens
