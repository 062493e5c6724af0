"""Speculative decoding, and the plain loop that it is measured against."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from harness.distributed.world import World
from harness.engine.observer import TableRows
from harness.generation.cache import CachedModel
from harness.generation.probe import CachePlan, plan_rewinding
from harness.generation.sampling import accept_greedy, accept_sampled, choose, softmax_at
from harness.losses.draft.decoding.proposer import Proposal, Proposer, TargetWeights
from harness.losses.draft.model import DraftModel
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
class Round:
    anchor: int  # its position
    proposals: list[int]
    confidence_logits: list[float]
    verified: int
    accepted: int
    committed: int  # accepted + 1 for the target's own token, unless an accepted one was a stop token


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]
    seconds: float  # excludes the prefill, which gives the first token
    rounds: list[Round] = field(default_factory=list)


class SpeculativeDecoder:
    """Modifies `draft` in place: it is moved to the target's device and dtype.

    With a `world`, it is instead the draft in training, which stays as it is and may be sharded. All ranks then decode
    together and take rank 0's tokens, so that they run equally many passes even if their kernels round differently.
    """

    def __init__(
        self, draft: DraftModel, target: LanguageModel, world: World | None = None, plan: CachePlan | None = None
    ) -> None:
        self._model, dtype = target, target.head.weight.dtype
        self.plan = plan or plan_rewinding(target, "Choose another model.")
        self._taps = LayerTaps(target, draft.architecture.target_layer_ids)
        self.draft, self._world = draft, world
        if world is None:
            draft.requires_grad_(False).eval().to(target.device)
            draft.layers.to(dtype)  # with their norms, as in training
            for module in draft.modules():
                if isinstance(module, nn.Linear):  # otherwise autocast would convert these in every round
                    module.to(dtype)
        embedding = target.model.get_input_embeddings().weight.detach()
        self._target = TargetWeights.for_draft(draft, embedding, target.head.weight.detach())

    def speculate(self, prompt: list[int], options: DecodeOptions, rng: np.random.Generator) -> Decoded:
        with torch.no_grad() if self._world else torch.inference_mode():  # FSDP cannot gather in inference mode
            return self._speculate(prompt, options, rng, self._world or World())

    def _speculate(self, prompt: list[int], options: DecodeOptions, rng: np.random.Generator, world: World) -> Decoded:
        end = self._end(prompt, options)
        cache, proposer = self.plan.kind(self._model, end), Proposer(self.draft, self._target, end)
        depths = options.max_proposals or self.draft.architecture.proposals
        logits, features = self._run_target(cache, prompt, last=1)
        ids, rounds = [*prompt, world.broadcast(int(choose(logits[0], options.temperature, rng.random())))], []
        started = time.perf_counter()
        while len(ids) < end and ids[-1] not in options.stop_tokens:
            anchor = len(ids) - 1  # both caches hold exactly the positions before it
            proposal = proposer.propose(features, ids[-1], depths, options.temperature, rng)
            offered = world.broadcast(_tokens_to_verify(proposal, options)[: end - len(ids) - 1])
            logits, features = self._run_target(cache, [ids[-1], *offered], last=len(offered) + 1)
            if proposal.probs is None:
                accepted, own = accept_greedy(offered, logits)
            else:
                accepted, own = accept_sampled(offered, softmax_at(logits, options.temperature), proposal.probs, rng)
            accepted, own = world.broadcast((accepted, own))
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


def _tokens_to_verify(proposal: Proposal, options: DecodeOptions) -> list[int]:
    """Whether a depth is verified must not depend on its own token or a later one, or sampling would be biased."""
    for depth, token in enumerate(proposal.tokens):
        if options.threshold:
            scale = options.calibration[depth] if depth < len(options.calibration) else 1.0
            if (1 + math.tanh(proposal.confidence_logits[depth] / scale / 2)) / 2 < options.threshold:  # the sigmoid
                return proposal.tokens[:depth]
        if token in options.stop_tokens:
            return proposal.tokens[: depth + 1]
    return proposal.tokens


def accepted_length(rounds: Sequence[Round]) -> float:
    """Tokens committed per round. An answer's first token comes from no round, and is not counted."""
    return sum(each.committed for each in rounds) / len(rounds)


def by_position(rounds: Sequence[Round]) -> TableRows:
    """`survival` is the acceptance rate at a depth; `conditional` counts only rounds that accepted all before it."""
    rows = []
    for depth in range(1, max(each.verified for each in rounds) + 1):
        offered = [each for each in rounds if each.verified >= depth]
        reached = sum(each.accepted >= depth - 1 for each in offered)
        accepted = sum(each.accepted >= depth for each in offered)
        rows.append(
            {
                "position": depth,
                "proposed": len(offered),
                "accepted": accepted,
                "survival": accepted / len(offered),
                "conditional": accepted / reached if reached else None,
            }
        )
    return rows
