"""The same answer on any layout, with real gloo processes. One launch per rank count serves every test."""

import copy

import numpy as np
import pytest
import torch

from tests.support.launch import write_lines
from tests.support.scenarios import settings_of, train_all

LOSSES = {
    "dspark": ["loss=dspark", "loss.num_layers=2", "loss.num_anchors=6"],
    "dspark-rnn-subset": ["loss=dspark", "loss.markov_head_type=rnn", "loss.draft_vocab_size=90"],
    "domino": ["loss=domino", "loss.gru_hidden_dim=16", "loss.lambda_base_decay=1"],
    "dflash": ["loss=dflash"],
    "dpace": ["loss=dpace"],
    "dflash2": ["loss=dflash2", "loss.sliding_window=9", "loss.num_anchors=6"],
    "eagle3": ["loss=eagle3", "loss.ttt_steps=3", "loss.row_loss=lk", "loss.draft_vocab_size=90"],
    "sft": ["loss=sft"],
    "dpo": ["loss=dpo", "loss.sft_weight=0.5", "loss.activation_checkpointing=true"],
}
DRAFTS = [name for name in LOSSES if name not in ("sft", "dpo")]
QUICK = ["dspark", "eagle3", "sft", "dpo"]

# name: (ranks, overrides). Steps hold 5, 5 and 1 examples, so the last leaves all ranks but one empty.
LAYOUTS = {
    "1-packed": (1, []),
    "1-single": (1, ["collator=single"]),
    "1-padded-by-2": (1, ["collator=padded", "loader.micro_batch_size=2"]),
    "1-fixed": (1, ["collator.fixed_length=true", "collator.max_tokens=128"]),
    "2-packed-by-1": (2, ["loader.micro_batch_size=1"]),
    "2-fsdp": (2, ["parallel=fsdp", "loader.micro_batch_size=2"]),
    "3-single": (3, ["collator=single"]),
    "3-padded": (3, ["collator=padded"]),
    "3-packed": (3, []),
    "3-fsdp-by-1": (3, ["parallel=fsdp", "loader.micro_batch_size=1"]),
}
BASE = "1-packed"
OTHERS = [name for name in LAYOUTS if name != BASE]
FREE_LAYOUTS = ["1-padded-by-2", "2-packed-by-1", "2-fsdp", "3-packed"]
FREE_LOSSES = ["dspark", "sft", "dpo"]
EMPTY_LAYOUTS = ["1-single", "2-packed-by-1", "2-fsdp", "3-packed"]
LAYOUT_KEYS = ("collator", "parallel")
COUNTS = ("data/examples", "data/sequences", "data/tokens", "data/targets")


def marked(losses):
    return [pytest.param(loss, marks=[] if loss in QUICK else [pytest.mark.slow]) for loss in losses]


def tokens(rng, length, mask=None):
    mask = rng.random(length) < 0.85 if mask is None else mask
    return {"input_ids": rng.integers(4, 260, length).tolist(), "loss_mask": [int(flag) for flag in mask]}


def pair(rng):
    prompt, chosen, rejected = ("".join(rng.choice(list("abcde "), rng.integers(2, 15))) + "." for _ in range(3))
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    tests = [test for test in request.session.items if test.module is request.module]
    wanted = {test.callspec.params["loss"] if hasattr(test, "callspec") else "sft" for test in tests}
    folder, rng = tmp_path_factory.mktemp("layouts"), np.random.default_rng(0)
    sequences = write_lines(folder / "sequences.jsonl", [tokens(rng, rng.integers(8, 60)) for _ in range(15)])
    pairs = write_lines(folder / "pairs.jsonl", [pair(rng) for _ in range(15)])
    # In order, two to a step: one without anchors and one with; then two without; then two with.
    masks = [np.arange(20) % 2 if empty else np.ones(12) for empty in (1, 0, 1, 1, 0, 0)]
    empty = write_lines(folder / "empty.jsonl", [tokens(rng, len(mask), mask) for mask in masks])
    layouts = {name: settings_of(*overrides) for name, (_, overrides) in LAYOUTS.items()}
    by_ranks = {1: {}, 2: {}, 3: {}}

    def add(kind, loss, names, *overrides):
        if loss not in wanted:
            return
        data = [pairs if loss == "dpo" else sequences, "data.eval_fraction=0.5", "data.eval_max_examples=4"]
        no_decode = ["loss.decode_prompts=0"] * (loss in DRAFTS)
        base = settings_of(*LOSSES[loss], *data, *no_decode, "loader.batch_size=5", *overrides)
        for name in names:
            layout = layouts[name.removesuffix("-again")]
            settings = copy.deepcopy(base) | {key: layout[key] for key in LAYOUT_KEYS}
            settings["loader"]["micro_batch_size"] = layout["loader"]["micro_batch_size"]
            by_ranks[int(name[0])][f"{kind}/{loss}/{name}"] = settings

    for loss in LOSSES:
        add("frozen", loss, LAYOUTS, "train.epochs=1", "optim.lr=0")
    for loss in FREE_LOSSES:
        add("free", loss, [BASE, *FREE_LAYOUTS, "3-packed-again"], "train.steps=20", "optim.lr=3e-4")
    for loss in DRAFTS:
        in_order = [empty, "data.eval_fraction=0", "loader.shuffle=false", "loader.batch_size=2", "train.steps=3"]
        add("empty", loss, [BASE, *EMPTY_LAYOUTS], *in_order, "optim.weight_decay=0.1")
    add(
        "budget",
        "sft",
        [BASE, "3-packed"],
        "loader=tokens",
        "loader.batch_size=null",
        "loader.tokens=100",
        "train.epochs=2",
    )
    return {name: run for ranks, each in by_ranks.items() for name, run in train_all(each, ranks, folder).items()}


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def results(numbers):
    return {name: value for name, value in numbers.items() if name.startswith(("train/", "eval/"))}


@pytest.mark.parametrize("layout", OTHERS)
@pytest.mark.parametrize("loss", marked(LOSSES))
def test_from_the_same_weights_loss_and_gradient_agree(runs, loss, layout):
    base, other = runs[f"frozen/{loss}/{BASE}"], runs[f"frozen/{loss}/{layout}"]
    assert [numbers["data/examples"] for numbers in other.numbers[1:]] == [5, 5, 1]
    for step in (1, 2, 3):
        assert other.numbers[step]["train/loss"] == pytest.approx(base.numbers[step]["train/loss"], rel=1e-5)
        assert distance(other.gradients[step - 1], base.gradients[step - 1]) < 1e-5


@pytest.mark.parametrize("layout", OTHERS)
@pytest.mark.parametrize("loss", marked(LOSSES))
def test_metrics_counts_and_evaluation_agree(runs, loss, layout):
    base, other = runs[f"frozen/{loss}/{BASE}"], runs[f"frozen/{loss}/{layout}"]
    assert other.indices == base.indices
    assert other.numbers[0]["eval/examples"] == 4
    for ours, theirs in zip(other.numbers, base.numbers, strict=True):
        # An untrained policy ties with its reference, so rounding decides which answer wins.
        wanted = {name: value for name, value in results(theirs).items() if "reward_accuracy" not in name}
        assert {name: ours[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-5)
        assert [ours.get(name) for name in COUNTS] == [theirs.get(name) for name in COUNTS]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", marked(LOSSES))
def test_flops_agree_but_for_a_beginning_that_packed_documents_share(runs, loss, layout):
    ours, apart = (
        np.array([numbers["data/flops"] for numbers in runs[f"frozen/{loss}/{name}"].numbers[1:]])
        for name in (layout, "1-single")
    )
    if loss == "dpo" and not any(each.startswith("collator") for each in LAYOUTS[layout][1]):
        assert (ours < 0.9 * apart).all()
    else:
        assert ours == pytest.approx(apart, rel=1e-9)


@pytest.mark.parametrize("layout", FREE_LAYOUTS)
@pytest.mark.parametrize("loss", FREE_LOSSES)
def test_twenty_free_steps_agree(runs, loss, layout):
    base, other = runs[f"free/{loss}/{BASE}"], runs[f"free/{loss}/{layout}"]
    losses = [[numbers["train/loss"] for numbers in run.numbers[1:]] for run in (base, other)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert distance(other.gradients[-1], base.gradients[-1]) < 1e-3
    assert distance(other.weights[-1], base.weights[-1]) < 1e-3 < distance(base.weights[-1], base.weights[0])


@pytest.mark.parametrize("loss", FREE_LOSSES)
def test_one_layout_repeats_bit_for_bit(runs, loss):
    first, second = runs[f"free/{loss}/3-packed"], runs[f"free/{loss}/3-packed-again"]
    assert list(map(results, first.numbers)) == list(map(results, second.numbers))
    assert torch.equal(first.weights[-1], second.weights[-1])


@pytest.mark.parametrize("layout", EMPTY_LAYOUTS)
@pytest.mark.parametrize("loss", marked(DRAFTS))
def test_a_rank_without_anchors_adds_nothing(runs, loss, layout):
    base, other = runs[f"empty/{loss}/{BASE}"], runs[f"empty/{loss}/{layout}"]
    assert other.numbers[1]["train/loss"] == pytest.approx(base.numbers[1]["train/loss"], rel=1e-5)
    assert distance(other.gradients[0], base.gradients[0]) < 1e-5


@pytest.mark.parametrize("layout", EMPTY_LAYOUTS)
@pytest.mark.parametrize("loss", marked(DRAFTS))
def test_a_step_without_anchors_changes_no_weight_and_is_counted(runs, loss, layout):
    run = runs[f"empty/{loss}/{layout}"]
    assert [numbers["train/empty_steps"] for numbers in run.numbers[1:]] == [0, 1, 1]
    assert run.numbers[2]["train/loss"] == 0
    assert not run.gradients[1].any()
    assert torch.equal(run.weights[2], run.weights[1])
    assert not torch.equal(run.weights[3], run.weights[2])


def test_a_token_budget_makes_the_same_steps_on_any_rank_count(runs):
    base, other = runs[f"budget/sft/{BASE}"], runs["budget/sft/3-packed"]
    assert other.indices == base.indices
    assert all(0 < numbers["data/tokens"] <= 100 for numbers in other.numbers[1:])
    assert sum(numbers["data/examples"] for numbers in other.numbers[1:]) == 2 * 11
    assert distance(other.gradients[0], base.gradients[0]) < 1e-5


def test_imbalance_and_padding_are_measured(runs):
    alone, spread, fixed = (runs[f"frozen/sft/{name}"].numbers[3] for name in (BASE, "3-packed", "1-fixed"))
    assert (alone["data/rank_imbalance"], spread["data/rank_imbalance"]) == pytest.approx((1, 3))
    assert (spread["data/padding"], fixed["data/padding"]) == (0, 128 - fixed["data/tokens"])
