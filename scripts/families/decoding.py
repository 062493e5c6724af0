"""Checks of generation against a model's own greedy output without a cache."""

from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from harness.generation.batch import generate
from harness.generation.probe import CachePlan, plan_generation
from harness.generation.sampling import most_likely
from harness.losses.draft.architecture import Architecture, backbone_sizes
from harness.losses.draft.decoding import decoder as decoder_module
from harness.losses.draft.decoding.decoder import DecodeOptions, SpeculativeDecoder
from harness.losses.draft.decoding.proposer import Proposer
from harness.losses.draft.model import BlockDraft
from harness.losses.draft.taps import LayerTaps
from harness.models.language_model import LanguageModel

_LONG, _TOKENS = [3, 5, 4, 3, 11, 5, 9, 20, 7, 31, 8], 22  # both longer than a tiny model's windows
_WRONG = {1, 3, 6, 10}  # positions, so that rounds accept from none of their proposals to all
_TIE = 1e-4  # of the largest logit


@torch.no_grad()
def check_lossless(model: LanguageModel) -> tuple[CachePlan, CachePlan]:
    """Speculative and batched decoding of a float32 `LanguageModel` must give its own greedy tokens.

    Raises `UserError` if the model is refused, and `AssertionError` if it is wrong. Returns the two cache plans.
    """
    prompts, limits = [_LONG[:6], _LONG, [3], _LONG[:3]], [5, _TOKENS, 12, 2]
    batch_plan = plan_generation(model, "")
    found = sorted(generate(model, batch_plan, prompts, limits, (), lambda logits, *_: most_likely(logits).tolist()))
    assert [len(each.tokens) for each in found] == limits
    for prompt, each in zip(prompts, found, strict=True):
        _assert_greedy(model, prompt, each.tokens)

    draft, answer = _draft_for(model), found[1].tokens
    taps = LayerTaps(model, draft.architecture.target_layer_ids)
    taps.check()
    states, _ = taps.read(lambda: model.hidden_states(input_ids=_as_row(model, _LONG + answer), use_cache=False))
    expected, seen = torch.cat(states, dim=-1)[0], []

    class Informed(Proposer):
        def propose(self, new: Any, *arguments: Any) -> Any:
            seen.extend(new[0].features)
            start = len(seen) - len(_LONG) + 1
            tokens = [token ^ (place in _WRONG) for place, token in enumerate(answer)][start : start + 4]
            return [super().propose(new, *arguments)[0]._replace(tokens=tokens)]

    decoder, options, rng = SpeculativeDecoder(draft, model), DecodeOptions(_TOKENS), np.random.default_rng(0)
    with mock.patch.object(decoder_module, "Proposer", Informed):
        decoded = decoder.speculate(_LONG, options, rng)
    _assert_greedy(model, _LONG, decoded.tokens)
    _assert_greedy(model, _LONG, decoder.target_only(_LONG, options, rng).tokens)
    if decoded.tokens == answer == _up_to_padding(model, answer):  # unless a tie fell the other way
        assert [each.accepted for each in decoded.rounds[:5]] == [0, 1, 2, 3, 4]
        error = (torch.stack(seen) - expected[: len(seen)]).norm(dim=1) / expected[: len(seen)].norm(dim=1)
        # Not the largest: sparse attention breaks its ties by the length of a pass, even without a cache.
        assert error.median() < 1e-2, "the draft reads other features than in training"
    return decoder.plan, batch_plan


def _up_to_padding(model: LanguageModel, tokens: list[int]) -> list[int]:
    """RoBERTa gives its pad token no position, and a random model may write one."""
    pad = getattr(model.config, "pad_token_id", None)
    return tokens[: tokens.index(pad) + 1] if pad in tokens else tokens


def _assert_greedy(model: LanguageModel, prompt: list[int], tokens: list[int]) -> None:
    tokens = _up_to_padding(model, tokens)
    hidden = model.hidden_states(input_ids=_as_row(model, prompt + tokens[:-1]), use_cache=False)
    logits = model.head.logits(hidden[0, len(prompt) - 1 :])
    gaps = logits.amax(dim=1) - logits[range(len(tokens)), tokens]
    assert gaps.max() <= _TIE * logits.abs().max(), f"token {int(gaps.argmax())} is not the model's own"


def _as_row(model: LanguageModel, ids: list[int]) -> Tensor:
    return torch.tensor([ids], device=model.device)


def _draft_for(model: LanguageModel) -> BlockDraft:
    layers = len(model.layers)
    shape = {"num_layers": 1, "mask_token_id": 1, "block_size": 5, "shift": 0, "head": None}
    taps = {"num_target_layers": layers, "target_layer_ids": tuple(range(max(1, layers - 1)))}
    return BlockDraft(Architecture(**backbone_sizes(model.config), **shape, **taps))
