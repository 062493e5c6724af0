"""The decoding of each evaluation: equal to real decoding, on any layout, with an interval that covers."""

import math

import numpy as np
import pytest
import torch

from harness.config.check import check
from harness.distributed.world import World
from harness.generation.chat import stop_tokens
from harness.generation.prompts import held_out_prompts
from harness.intervals import student_95
from harness.losses.draft.decoding.decoder import DecodeOptions, SpeculativeDecoder
from harness.losses.draft.decoding.evaluation import disagreement
from harness.losses.draft.decoding.replay import TargetAnswer, replay
from harness.losses.draft.decoding.rounds import Round, length_estimate
from harness.losses.draft.proposal import TargetWeights
from harness.models.language_model import LanguageModel
from harness.run.build import prepare_data
from harness.run.config import Config
from tests.losses.draft.small import random_draft
from tests.support.families import family_model, save_family
from tests.support.launch import write_lines
from tests.support.scenarios import settings_of, train_all
from tests.support.text import a_step

PROMPTS = [[3, 5, 4, 3, 1, 5], [2], [1, 1, 4, 0, 2, 3, 3, 5, 2, 0, 1], [4, 2, 0]]


@pytest.mark.parametrize("kind", ["dspark_rnn", "domino", "dflash2", "eagle3.1"])
@pytest.mark.parametrize("stops", [(), (1,)])
@torch.no_grad()
def test_a_batch_replays_the_rounds_of_real_decoding(kind, stops):
    """With six tokens, a random draft is often right."""
    model = family_model("llama", vocab_size=6, initializer_range=0.3).eval()
    draft = random_draft(kind, model.config, sliding_window=7, sliding_layers=(0,))
    decoder, answers, real = SpeculativeDecoder(draft, LanguageModel(model, "test")), [], []
    for number, prompt in enumerate(PROMPTS):
        options = DecodeOptions(30 - number, stop_tokens=frozenset(stops))
        decoded = decoder.speculate(prompt, options, np.random.default_rng(0))
        states = model(torch.tensor([prompt + decoded.tokens]), output_hidden_states=True).hidden_states
        end = len(prompt) + options.max_new_tokens
        answers.append(TargetAnswer(prompt + decoded.tokens, len(prompt), torch.cat(states[1:-1], dim=-1)[0], end))
        real.append(decoded.rounds)

    def outcomes(by_answer):
        return [
            [(each.anchor, each.proposals, each.verified, each.accepted, each.committed) for each in own]
            for own in by_answer
        ]

    weights = TargetWeights.for_tokens(None, model.get_input_embeddings().weight, model.lm_head.weight)
    assert outcomes(replay(draft, weights, answers, stops)) == outcomes(real)
    assert stops or any(each.accepted for rounds in real for each in rounds)
    assert len({len(rounds) for rounds in real}) > 1


def a_round(accepted):
    return Round(0, [], [], 7, accepted, accepted + 1)


def test_the_interval_covers_the_mean_when_prompts_differ():
    """An interval that took the rounds as independent would cover it about half of the time."""
    rng = np.random.default_rng(0)

    def estimate():
        return length_estimate(
            [list(map(a_round, rng.binomial(7, rng.uniform(0.1, 0.5), 20).tolist())) for _ in range(12)]
        )

    found = [estimate() for _ in range(400)]
    assert 0.92 < np.mean([each["accepted_length_low"] < 3.1 < each["accepted_length_high"] for each in found]) < 0.98
    assert length_estimate([[a_round(1)], []]) == {"accepted_length": 2}


def test_students_quantile_goes_on_past_its_table():
    assert [student_95(degrees) for degrees in (11, 30, math.inf)] == pytest.approx([2.201, 2.042, 1.960], abs=2e-3)


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("evaluation"), np.random.default_rng(0)

    def lines(name, count):
        rows = [{"input_ids": rng.integers(4, 40, 8 + row).tolist()} for row in range(count)]
        return write_lines(folder / f"{name}.jsonl", rows).partition("=")[2]

    data = [
        f"data.path={lines('train', 8)}",
        f"data.eval_path={lines('eval', 7)}",
        f"data.eval_sets.other={lines('other', 2)}",
    ]
    decoding = ["loss.decode_prompts=5", "loss.decode_tokens=12", "eval.every=1", "train.steps=2", "optim.lr=0"]
    return [save_family(folder / "target", "llama"), *data, *decoding, "loss.num_anchors=2"]


@pytest.mark.slow
def test_every_evaluation_decodes_each_set_alike_on_any_layout(overrides, tmp_path):
    """Seven prompts on three ranks leave two with a filler, and under FSDP their answers end in different rounds."""
    kinds = {"dspark": ["loss.num_layers=2"], "eagle3": ["loss.ttt_steps=3"]}
    jobs = {kind: settings_of(*overrides, f"loss={kind}", *keys) for kind, keys in kinds.items()}
    sharded = {
        kind: settings | {"parallel": settings_of("parallel=fsdp")["parallel"]} for kind, settings in jobs.items()
    }
    alone, spread = train_all(jobs, 1, tmp_path), train_all(sharded, 3, tmp_path)
    for kind in kinds:
        for ours, theirs in zip(spread[kind].numbers, alone[kind].numbers, strict=True):
            for name in ("accepted_length", "accepted_length_high", "decode_rounds"):
                for key in (f"eval/{name}", f"eval/other/{name}"):
                    assert ours[key] == pytest.approx(theirs[key])
            assert ours["eval/decode_rounds"] > ours["eval/other/decode_rounds"]


@torch.no_grad()
def test_the_evaluation_gives_what_real_decoding_does(overrides):
    config = check(Config, settings_of(*overrides))
    loss = config.loss.build(context := prepare_data(config, World()))
    numbers = loss.evaluate(a_step(training=False)).numbers

    options = DecodeOptions(12, stop_tokens=stop_tokens(loss.target.model.model, context.source.tokenizer, ()))
    decoder, prompts = (
        SpeculativeDecoder(loss.draft, loss.target.model),
        list(held_out_prompts(context.splits.eval))[:5],
    )
    rounds = [decoder.speculate(prompt, options, np.random.default_rng(0)).rounds for prompt in prompts]
    assert numbers["decode_rounds"] == sum(map(len, rounds))
    assert numbers["accepted_length"] == length_estimate(rounds)["accepted_length"]

    honest, flattering = (loss.decoding.summary(numbers | {"tau_greedy": estimate}) for estimate in (1.2, 4.5))
    assert not honest.alerts
    assert "estimates 4.50" in flattering.alerts[0]
    assert "unlike" in next(disagreement(3.0, 1.2, 16))
    assert not list(disagreement(3.6, 4.5, 16))
