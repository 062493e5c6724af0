"""Speculative decoding changes the speed and nothing else."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from harness.data.examples import TextExample
from harness.generation.prompts import held_out_prompts
from harness.generation.sampling import accept_sampled, draw
from harness.losses.draft.decoding import decoder as decoder_module
from harness.losses.draft.decoding.benchmark import Benchmark
from harness.losses.draft.decoding.decoder import Decoded, DecodeOptions, SpeculativeDecoder
from harness.losses.draft.decoding.proposer import Proposed, Proposer
from harness.losses.draft.decoding.rounds import Round, accepted_length, by_position
from harness.losses.draft.proposal import TargetWeights
from harness.models.language_model import LanguageModel
from tests.losses.draft.reference import Reference
from tests.losses.draft.small import KINDS, propose, random_draft
from tests.support.families import family_model
from tests.support.text import ListDataset, document

PROMPT = [3, 5, 4, 3, 1, 5]
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 8, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "mistral": {"sliding_window": 5},
    "gpt2": {"tie_word_embeddings": False},
}
CHI_SQUARE_LIMIT = 33.7  # nine degrees of freedom, p = 1e-4


def rng(seed=0):
    return np.random.default_rng(seed)


def decoder_for(model, kind="dspark", **options):
    return SpeculativeDecoder(random_draft(kind, model.config, **options), LanguageModel(model, "test"))


@torch.no_grad()
def greedy_without_cache(model, count):
    ids = list(PROMPT)
    for _ in range(count):
        ids.append(int(model.eval()(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(PROMPT) :]


def propose_from(monkeypatch, answer, *, wrong=(), confidence=(0.0,) * 4):
    """Swap in a draft that knows the answer, but for the positions in `wrong`."""
    predictions = [token + (position in wrong) for position, token in enumerate([*answer, 0, 0, 0, 0])]

    class Informed:
        def __init__(self, *_):
            self.seen = 0

        def propose(self, new, depths, *_):
            ((_, start, layer_states, tokens),) = new
            assert start == self.seen
            self.seen += len(layer_states)
            position = self.seen - len(PROMPT)
            assert tokens == [*PROMPT, *answer][start + 1 : self.seen + 1]
            return [Proposed(predictions[position + 1 : position + 1 + depths], None, list(confidence))]

    monkeypatch.setattr(decoder_module, "Proposer", Informed)


@pytest.fixture(scope="module")
def llama():
    return family_model("llama").eval()


@pytest.fixture(scope="module")
def answer(llama):
    return greedy_without_cache(llama, 21)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_is_the_targets_own(family, monkeypatch):
    model = family_model(family, **FAMILIES[family])
    expected, decoder = greedy_without_cache(model, 24), decoder_for(model)
    assert len(set(expected)) > 5
    assert decoder.target_only(PROMPT, DecodeOptions(24), rng()).tokens == expected
    assert decoder.speculate(PROMPT, DecodeOptions(24), rng()).tokens == expected

    propose_from(monkeypatch, expected, wrong={1, 3, 6, 10})
    decoded = decoder.speculate(PROMPT, DecodeOptions(24), rng())
    assert decoded.tokens == expected
    assert [each.accepted for each in decoded.rounds] == [0, 1, 2, 3, 4, 4, 2]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokens": [0, 2, 3, 7, 100, 263]},
        {"sliding_window": 5, "sliding_layers": (0,), "causal_layers": (0,)},
        {"sliding_window": 3, "sliding_layers": (0, 1), "window_from_anchor": True},
    ],
    ids=["all", "subset", "window", "window from the anchor"],
)
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_proposals_come_from_the_law_that_was_trained(llama, kind, options):
    draft, tokens = random_draft(kind, llama.config, **options), options.get("tokens")
    matrices = llama.get_input_embeddings().weight, llama.get_output_embeddings().weight
    proposer = Proposer(draft, TargetWeights.for_tokens(draft.tokens, *matrices), 16)
    layer_states, ids, depths = (
        torch.randn(9, 2 * llama.config.hidden_size),
        [*range(3, 13)],
        draft.architecture.proposals,
    )
    propose(proposer, layer_states[:6], ids[:7], 0, depths, 0.7, rng())
    proposal = propose(proposer, layer_states, ids, 6, depths, 0.7, rng())

    ids += proposal.tokens
    slots = Reference(draft, *matrices).block(ids, np.ones(len(ids), bool), layer_states, None, 9)
    logits = torch.stack([slot.logits for slot in slots])
    if kind == "dflash2":
        rescored = torch.stack([slot.selector_logits for slot in slots])
        logits = rescored.masked_fill(logits < logits.topk(3).values[:, -1:], -torch.inf)
    assert_close(proposal.probs, (logits / 0.7).softmax(-1), atol=1e-5, rtol=1e-3)
    assert set(proposal.tokens) <= set(tokens or range(llama.config.vocab_size))
    if kind.startswith("dspark"):
        assert proposal.confidence_logits == pytest.approx([slot.confidence_logit.item() for slot in slots], abs=1e-4)


@pytest.mark.parametrize("kind", ["domino", "dspark_rnn", "dflash2", "eagle3.1"])
def test_bfloat16_decodes(kind):
    decoder = decoder_for(family_model("llama").bfloat16(), kind, tokens=[0, 2, 3, 7])
    for temperature in (0.0, 1.0):
        assert len(decoder.speculate(PROMPT, DecodeOptions(6, temperature), rng()).tokens) == 6


def test_a_stop_inside_an_accepted_run_ends_the_answer_and_the_count(llama, answer, monkeypatch):
    propose_from(monkeypatch, answer)
    assert answer[7] not in answer[:7]
    decoded = decoder_for(llama).speculate(PROMPT, DecodeOptions(21, stop_tokens=frozenset({answer[7]})), rng())
    assert decoded.tokens == answer[:8]
    assert [(each.accepted, each.committed) for each in decoded.rounds] == [(4, 5), (2, 2)]
    assert accepted_length(decoded.rounds) == 3.5


@pytest.mark.parametrize("position", [0, 5])
def test_the_targets_own_token_may_be_the_stop(llama, answer, monkeypatch, position):
    propose_from(monkeypatch, answer)
    policy, decoder = DecodeOptions(21, stop_tokens=frozenset({answer[position]})), decoder_for(llama)
    assert decoder.speculate(PROMPT, policy, rng()).tokens == answer[: position + 1]
    assert decoder.target_only(PROMPT, policy, rng()).tokens == answer[: position + 1]


def test_a_refused_stop_ends_nothing(llama, answer, monkeypatch):
    propose_from(monkeypatch, answer, wrong={2})
    assert answer[2] + 1 not in answer
    assert (
        decoder_for(llama).speculate(PROMPT, DecodeOptions(21, 0, frozenset({answer[2] + 1})), rng()).tokens == answer
    )


def test_decoding_ends_at_the_targets_last_position():
    model = family_model("gpt2", max_position_embeddings=12)
    assert decoder_for(model).speculate(PROMPT, DecodeOptions(50), rng()).tokens == greedy_without_cache(model, 6)


@pytest.mark.parametrize(
    ("threshold", "calibration", "verified"), [(0, (), 4), (0.7, (), 2), (0.7, (1, 4), 1), (0.99, (), 0)]
)
def test_the_threshold_cuts_before_the_first_doubt(llama, answer, monkeypatch, threshold, calibration, verified):
    propose_from(monkeypatch, answer, confidence=(3.0, 2.0, -1000.0, 3.0))
    decoded = decoder_for(llama).speculate(
        PROMPT, DecodeOptions(21, threshold=threshold, calibration=calibration), rng()
    )
    assert decoded.tokens == answer
    assert decoded.rounds[0].verified == verified


@torch.no_grad()
def sample_and_judge(kind="dspark", tokens=None, doubted=0.0):
    """Pearson's statistic, and the rounds. The threshold is set where about `doubted` of the proposals fall short.

    Each token is mapped to a random point of its own interval under the target's distribution function, given
    all before it. The points are independent and uniform exactly if the tokens have the target's distribution.
    """
    model = family_model("llama", vocab_size=6, num_hidden_layers=2, initializer_range=0.1).eval()
    decoder, stream = decoder_for(model, kind, tokens=tokens, layers=1), rng()
    policy = DecodeOptions(100, 0.8)
    if doubted:
        logits = torch.tensor([each.confidence_logits for each in decoder.speculate(PROMPT, policy, stream).rounds])
        policy = replace(policy, threshold=float(logits.sigmoid().quantile(doubted)))
    answers = [decoder.speculate(PROMPT, policy, stream) for _ in range(8)]
    ids = torch.tensor([PROMPT + each.tokens for each in answers])
    probs = (model(ids).logits[:, len(PROMPT) - 1 : -1] / 0.8).softmax(-1).flatten(0, 1)
    drawn = ids[:, len(PROMPT) :].reshape(-1, 1)
    own, statistics = probs.gather(1, drawn), []
    for earlier in (torch.arange(6) < drawn, probs < own):  # two orders of the vocabulary, for two kinds of bias
        points = (probs * earlier).sum(1).numpy() + own[:, 0].numpy() * stream.random(len(own))
        counts = np.histogram(points, bins=10, range=(0, 1))[0]
        statistics.append(((counts - counts.mean()) ** 2 / counts.mean()).sum())
    return max(statistics), [each for answer in answers for each in answer.rounds]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"doubted": 0.25},
        {"kind": "domino", "tokens": [3, 4, 5]},
        pytest.param({"kind": "dflash2"}, marks=pytest.mark.slow),
        pytest.param({"kind": "eagle3"}, marks=pytest.mark.slow),
    ],
    ids=["plain", "threshold", "draft vocabulary", "candidates", "chain"],
)
def test_sampled_output_has_the_targets_law(options):
    statistic, rounds = sample_and_judge(**options)
    assert statistic < CHI_SQUARE_LIMIT
    assert {0, 1, 2} <= {each.accepted for each in rounds}
    if "doubted" in options:
        assert 0.2 < np.mean([each.verified < 4 for each in rounds]) < 0.95


def test_that_test_catches_a_sampler_that_redraws_from_the_target(monkeypatch):
    def without_the_residual(proposals, p, q, stream):
        accepted, _ = accept_sampled(proposals, p, q, stream)
        return accepted, int(draw(p[accepted], stream.random()))

    monkeypatch.setattr(decoder_module, "accept_sampled", without_the_residual)
    assert sample_and_judge("domino", [3, 4, 5])[0] > 2 * CHI_SQUARE_LIMIT


@pytest.mark.parametrize("uniform", [0.0, 0.5, math.nextafter(1, 0)])
def test_a_token_of_no_weight_is_never_drawn(uniform):
    assert int(draw(torch.tensor([0.0, 0.2, 0.0, 0.2, 0.0]), uniform)) in (1, 3)


def a_round(verified, accepted):
    return Round(0, [], [], verified, accepted, accepted + 1)


def test_survival_and_conditional_acceptance():
    rounds = [a_round(3, 0), a_round(3, 1), a_round(3, 1), a_round(2, 2), a_round(0, 0)]
    assert accepted_length(rounds) == 9 / 5
    assert [tuple(row.values()) for row in by_position(rounds)] == [
        (1, 4, 3, 3 / 4, 3 / 4),
        (2, 4, 1, 1 / 4, 1 / 3),
        (3, 3, 0, 0, None),
    ]


def test_the_summary_compares_speeds_and_owns_up_to_a_mismatch():
    drafted, target_only = Decoded([1, 2, 3], 1.0, [a_round(2, 1)]), Decoded([1, 2, 3], 3.0)
    summary = Benchmark(
        DecodeOptions(3), [drafted] * 2, [target_only, replace(target_only, tokens=[1, 2, 4])]
    ).summary()
    assert (summary["speedup"], summary["matches_target"], summary["matching_prompts"]) == (3.0, False, 1)


def test_held_out_prompts_end_where_the_answer_starts():
    chat, text = document(range(8), [0, 0, 0, 1, 1, 0, 1, 1]), document(range(10))
    dataset = ListDataset([TextExample(0, (chat,)), TextExample(1, (text,))])
    assert list(held_out_prompts(dataset)) == [[0, 1, 2], [0, 1, 2, 3, 4]]
