"""Speculative decoding, and the plain loop that it is measured against."""

import math
import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from harness.generation.cache import CachedModel
from harness.generation.probe import plan_rewinding
from harness.generation.sampling import accept_greedy, accept_sampled, choose, softmax_at
from harness.losses.draft.decoding.proposer import ContextRows, Proposed, Proposer
from harness.losses.draft.decoding.rounds import Round
from harness.losses.draft.model import Draft
from harness.losses.draft.proposal import TargetWeights
from harness.losses.draft.taps import LayerTaps
from harness.models.language_model import LanguageModel
from harness.models.structure import max_positions


@dataclass(frozen=True)
class DecodeOptions:
    max_new_tokens: int
    temperature: float = 0.0
    stop_tokens: frozenset[int] = frozenset()
    max_proposals: int | None = None
    threshold: float = 0.0  # verification stops before the first proposal with a lower confidence
    calibration: tuple[float, ...] = ()  # what each depth's confidence logit is divided by; 1 beyond its end


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]
    seconds: float  # excludes the prefill, which gives the first token
    rounds: list[Round] = field(default_factory=list)


class SpeculativeDecoder:
    """Modifies `draft` in place: it is moved to the target's device and dtype."""

    def __init__(self, draft: Draft, target: LanguageModel) -> None:
        self._model, dtype = target, target.head.weight.dtype
        self.plan = plan_rewinding(target, "Choose another model.")
        self._taps = LayerTaps(target, draft.architecture.target_layer_ids)
        self.draft = draft.requires_grad_(False).eval().to(target.device)
        for module in draft.modules():
            # Units with their norms, as in training. Autocast would convert the other matrices in every round.
            if module in draft.shard_units() or isinstance(module, nn.Linear):
                module.to(dtype)
        embedding = target.model.get_input_embeddings().weight.detach()
        self._target = TargetWeights.for_tokens(draft.tokens, embedding, target.head.weight.detach())

    @torch.inference_mode()
    def speculate(self, prompt: list[int], options: DecodeOptions, rng: np.random.Generator) -> Decoded:
        end = self._end(prompt, options)
        cache, proposer = self.plan.kind(self._model, end), Proposer(self.draft, self._target, end)
        depths = options.max_proposals or self.draft.architecture.proposals
        logits, features = self._run_target(cache, prompt, last=1)
        ids, rounds = [*prompt, int(choose(logits[0], options.temperature, rng.random()))], []
        started = time.perf_counter()
        while len(ids) < end and ids[-1] not in options.stop_tokens:
            anchor = len(ids) - 1  # the target's cache holds exactly the positions before it
            new = ContextRows(0, anchor - len(features), features, ids[-len(features) :])
            (proposal,) = proposer.propose([new], depths, options.temperature, rng)
            offered = proposal.to_verify(options.stop_tokens, room=end - len(ids))[: _confident(proposal, options)]
            logits, features = self._run_target(cache, [ids[-1], *offered], last=len(offered) + 1)
            if proposal.probs is None:
                accepted, own = accept_greedy(offered, logits)
            else:
                accepted, own = accept_sampled(offered, softmax_at(logits, options.temperature), proposal.probs, rng)
            ids += offered[:accepted]
            if ids[-1] not in options.stop_tokens:
                ids.append(own)
            cache.rewind(anchor + accepted + 1)
            features = features[: accepted + 1]
            committed = len(ids) - 1 - anchor
            rounds.append(Round(anchor, proposal.tokens, proposal.confidence_logits, len(offered), accepted, committed))
        return Decoded(ids[len(prompt) :], time.perf_counter() - started, rounds)

    @torch.inference_mode()
    def target_only(self, prompt: list[int], options: DecodeOptions, rng: np.random.Generator) -> Decoded:
        """The baseline: the target alone, with the same cache and sampler, and no hooks."""
        end = self._end(prompt, options)
        cache = self.plan.kind(self._model, end)

        def next_token(new: list[int]) -> int:
            return int(choose(self._model.head.logits(cache.run([new])[0, -1:])[0], options.temperature, rng.random()))

        ids = [*prompt, next_token(prompt)]
        started = time.perf_counter()
        while len(ids) < end and ids[-1] not in options.stop_tokens:
            ids.append(next_token(ids[-1:]))
        return Decoded(ids[len(prompt) :], time.perf_counter() - started)

    def _run_target(self, cache: CachedModel, ids: list[int], *, last: int) -> tuple[Tensor, Tensor]:
        """The logits of the `last` tokens, and the features of all, [tokens, target layers x hidden]."""
        layer_states, hidden = self._taps.read(lambda: cache.run([ids], rewindable=cache.length > 0))
        assert hidden is not None
        features = torch.cat([states[0, -len(ids) :] for states in layer_states], dim=-1)
        return self._model.head.logits(hidden[0, -last:]), features

    def _end(self, prompt: list[int], options: DecodeOptions) -> int:
        wanted = len(prompt) + options.max_new_tokens
        return min(wanted, max_positions(self._model.config) or wanted)


def _confident(proposal: Proposed, options: DecodeOptions) -> int:
    """How many depths pass the threshold. None may be cut for its own token or a later one, or sampling is biased."""
    for depth, logit in enumerate(proposal.confidence_logits if options.threshold else ()):
        scale = options.calibration[depth] if depth < len(options.calibration) else 1.0
        if (1 + math.tanh(logit / scale / 2)) / 2 < options.threshold:  # the sigmoid
            return depth
    return len(proposal.tokens)
