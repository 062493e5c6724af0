import math

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.config.check import check
from harness.data.collators import PackedCollator
from harness.distributed.world import World
from harness.errors import UserError
from harness.losses.policy import reference
from harness.losses.policy.head import summed_cross_entropy, token_scores
from harness.models.head import OutputHead
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from tests.support.allocations import LiveStorages
from tests.support.families import family_model, save_family
from tests.support.launch import write_lines
from tests.support.scenarios import settings_of, train
from tests.support.text import a_step, random_examples, run_batch

EXAMPLES = random_examples([30, 11, 5])


def trainer_of(*overrides):
    config = check(Config, settings_of(*overrides))
    return build_trainer(config, prepare_data(config, World()))


@pytest.mark.parametrize(("biased", "cap"), [(False, None), (True, None), (False, 9.0), (True, 9.0)])
@pytest.mark.parametrize(
    ("rows", "chunk_size", "fused"), [(23, None, False), (23, 5, False), (23, 5, True), (0, 5, False)]
)
def test_both_heads_equal_autograd(rows, chunk_size, fused, biased, cap, monkeypatch):
    monkeypatch.setattr("harness.losses.kernels.is_simulated", lambda: True)  # the fused form, without the compiler
    monkeypatch.setattr("harness.losses.chunks._CPU_TILE_ELEMENTS", 150)
    torch.manual_seed(0)
    inputs = [each.requires_grad_() for each in (8 * torch.randn(rows, 8), torch.randn(50, 8), torch.randn(50))]
    hidden, weight, bias = inputs
    inputs, head = inputs[: 2 + biased], OutputHead(weight, bias if biased else None, cap)
    labels, weights, logits = torch.randint(50, [rows]), torch.randn(rows), hidden @ weight.T + biased * bias
    logits = cap * torch.tanh(logits / cap) if cap else logits
    plain = cross_entropy(logits, labels, reduction="none")

    total, scores = summed_cross_entropy(hidden, head, labels, chunk_size, fused=fused)
    assert_close(total, plain.sum())
    assert_close(scores.correct, logits.argmax(dim=1) == labels)
    assert_close(
        token_scores(hidden, head, labels, chunk_size, fused=fused, collision=True).collision,
        logits.softmax(dim=1).square().sum(dim=1),
    )
    weighted = (weights * token_scores(hidden, head, labels, chunk_size, fused=fused).log_prob).sum()
    for ours, theirs in ((0.3 * total, 0.3 * plain.sum()), (weighted, -(weights * plain).sum())):
        expected = torch.autograd.grad(theirs, inputs, retain_graph=True)
        assert_close(torch.autograd.grad(ours, inputs), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_sft_equals_the_models_own_loss_without_dropout(tmp_path, family, checkpointing):
    model = save_family(tmp_path, family)
    loss = trainer_of("loss=sft", model, f"loss.activation_checkpointing={checkpointing}").loss.train()
    batch, calls = PackedCollator(99, False)(EXAMPLES), []
    loss.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    ours, _ = run_batch(loss, batch, loss.prepare_batch(batch, a_step()))
    ours.backward()

    plain, total = family_model(family).eval(), 0
    for (text,) in (example.documents for example in EXAMPLES):
        ids = torch.from_numpy(text.ids)[None]
        total += plain(ids, labels=ids.where(torch.from_numpy(text.targets), -100)).loss * text.targets[1:].sum()
    (theirs := total / batch.counts()["targets"]).backward()
    assert_close(ours, theirs)
    assert_close([p.grad for p in loss.parameters()], [p.grad for p in plain.parameters()], rtol=1e-4, atol=1e-5)
    assert len(calls) == 1 + checkpointing


@pytest.mark.parametrize(
    ("loss", "family", "tied"), [("sft", "llama", True), ("sft", "gpt2", True), ("dpo", "qwen2", False)]
)
def test_the_export_loads_with_the_trained_weights(tmp_path, loss, family, tied):
    model = save_family(tmp_path / "base", family, tie_word_embeddings=tied)
    trainer = trainer_of(f"loss={loss}", model, "train.steps=2", "optim.lr=1e-2", "data.eval_fraction=0")
    trainer.fit([])
    separate = {name: weight.clone() for name, weight in trainer.loss.state_dict().items()}  # as under FSDP
    trainer.loss.export(separate, tmp_path)

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), trainer.loss.model.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(loaded.lm_head.weight, family_model(family, tie_word_embeddings=tied).lm_head.weight)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template


def test_examples_longer_than_the_models_positions_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"Did you mean data\.max_length=16"):
        trainer_of("loss=sft", save_family(tmp_path, "gpt2", max_position_embeddings=16))


@pytest.fixture
def dpo(tmp_path, monkeypatch):
    """Trains on ten pairs, two of them held out. Returns the metrics, and how many pairs the reference scored."""
    records = [{"prompt": f"Say {n}.", "chosen": f"Gladly: {n}.", "rejected": "No way."} for n in range(10)]
    common = [write_lines(tmp_path / "pairs.jsonl", records), f"data.cache_dir='{tmp_path}'", "data.eval_fraction=0.2"]
    scored, score = [], reference._ReferenceScorer._score
    monkeypatch.setattr(
        reference._ReferenceScorer, "_score", lambda self, pairs: scored.append(len(pairs)) or score(self, pairs)
    )

    def run(*overrides):
        scored.clear()
        numbers = train(settings_of("loss=dpo", *common, "train.steps=4", "optim.lr=1e-3", *overrides)).numbers
        return numbers, sum(scored)

    return run


def losses(numbers):
    return [each["train/loss"] for each in numbers[1:]]


def test_dpo_starts_at_ln_2_and_learns(dpo):
    numbers, _ = dpo()
    assert [numbers[0]["eval/loss"], numbers[1]["train/loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert numbers[-1]["eval/reward_accuracy"] == 1
    assert numbers[-1]["eval/reward_margin"] > 0.1


def test_jobs_share_the_reference_and_score_only_what_they_need(dpo):
    assert dpo("train.steps=1")[1] == 2 + 2
    shared, scored = dpo("loader.micro_batch_size=1")
    assert scored == 6
    assert dpo("loss.variant=dpo_norm", "seed=5", "collator.max_tokens=64")[1] == 0
    assert dpo("train.precision=bf16")[1] == 10
    assert losses(shared) == losses(dpo("loader.micro_batch_size=1")[0])


def test_simpo_needs_no_reference(dpo):
    assert dpo("loss.variant=simpo")[1] == 0


def test_weights_replaced_in_place_are_scored_again(dpo, tmp_path):
    dpo(save_family(tmp_path / "model", "llama"))
    numbers, scored = dpo(save_family(tmp_path / "model", "llama", initializer_range=0.1))
    assert scored == 10
    assert numbers[1]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("damage", [lambda data: data[:40], lambda data: data[:200] + b"\1\2\3\4" + data[204:]])
def test_a_damaged_reference_is_scored_again(dpo, tmp_path, damage):
    whole, _ = dpo()
    (path,) = tmp_path.glob("reference-*/*-train.npz")
    path.write_bytes(damage(path.read_bytes()))
    again, scored = dpo()
    assert (losses(again), scored) == (losses(whole), 8)


def test_a_frozen_head_gets_no_gradient_and_allocates_none():
    hidden, weight = torch.randn(9, 4, requires_grad=True), torch.randn(1000, 4)
    with LiveStorages() as storages:
        summed_cross_entropy(hidden, OutputHead(weight), torch.arange(9), chunk_size=1)[0].backward()
    assert hidden.grad.any()
    assert storages.peak < 2 * weight.nbytes
