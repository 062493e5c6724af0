"""The fast path against the plain reference, and what a block may and may not see."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from harness.config.check import check
from harness.data.collators import PackedCollator, PaddedCollator, SingleCollator
from harness.data.examples import TextExample
from harness.distributed.world import World
from harness.errors import UserError
from harness.losses.draft.architecture import choose_mask_token, choose_target_layers, spread_layers
from harness.losses.draft.blocks import adjacent_targets, most_frequent_targets, sample_anchors
from harness.models.structure import decoder_layers
from harness.models.tiny import tiny_tokenizer
from harness.run.build import prepare_data
from harness.run.config import Config
from tests.losses.draft.reference import Reference, objective
from tests.support.families import family_model, save_family
from tests.support.launch import write_lines
from tests.support.scenarios import settings_of, train
from tests.support.text import ListDataset, a_step, document, random_examples, run_batch

EXAMPLES = random_examples([70, 23, 9, 2])
PACK = PackedCollator(999, fixed_length=False)


def build(*overrides):
    config = check(Config, settings_of(*overrides))
    context = prepare_data(config, World())
    torch.manual_seed(0)
    loss = config.loss.build(context)
    for parameter in loss.parameters():  # far from the start, where every head is next to silent
        parameter.data += 0.1 * torch.randn_like(parameter)
    return loss


@pytest.mark.parametrize(
    "overrides",
    [
        "loss=dspark loss.num_layers=2",
        "loss=dspark loss.markov_head_type=gated loss.confidence_head_with_markov=false loss.loss_decay_gamma=null",
        "loss=dspark loss.markov_head_type=rnn loss.draft_vocab_size=120",
        "loss=dspark loss.draft_vocab_size=120 loss.ce_weight=0.7 loss.confidence_weight=0.2",
        "loss=domino loss.gru_hidden_dim=16 loss.draft_vocab_size=120 loss.pure_draft_prefix_len=2",
        "loss=domino loss.gru_hidden_dim=16 loss.shift_label=false loss.pure_draft_prefix_len=0",
        "loss=dflash loss.draft_vocab_size=120",
        "loss=dpace loss.draft_vocab_size=120 loss.dpace_alpha=0.3",
        "loss=dspark loss.row_loss=kl loss.draft_vocab_size=120",
        "loss=domino loss.gru_hidden_dim=16 loss.row_loss=lk",
        "loss=dpace loss.row_loss=nla loss.draft_vocab_size=120",
        "loss=dflash loss.row_loss=tv loss.num_layers=2 loss.sliding_window=9 loss.sliding_layers=[1]",
        "loss=dflash loss.sliding_window=5 loss.window_from_anchor=true loss.causal_blocks=false",
        "loss=dflash loss.causal_blocks=true",
        "loss=dflash2 loss.num_layers=2 loss.selector_weight=0.7 loss.conv_kernel_size=3",
        "loss=dflash2 loss.row_loss=ce loss.draft_vocab_size=120 loss.selector_top_k=60",
        "loss=eagle3 loss.ttt_steps=3 loss.train_lm_head=true loss.draft_vocab_size=120",
        "loss=eagle3 loss.row_loss=ce loss.fc_norm=true loss.norm_output=true loss.sliding_window=9",
        "loss=eagle3 loss.row_loss=lk loss.norm_before_fc=true loss.norm_before_residual=true loss.step_decay=1",
        "loss=eagle3 loss.ttt_steps=4 loss.sliding_window=5 loss.window_from_anchor=true",
    ],
)
def test_the_fast_path_equals_the_plain_one(overrides, monkeypatch):
    monkeypatch.setattr("harness.losses.chunks._CPU_TILE_ELEMENTS", 1500)
    monkeypatch.setattr("harness.losses.draft.attention._CPU_GROUP_SLOTS", 16)
    loss = build(*overrides.split(), "loss.chunk_size=37", "loss.num_anchors=24")
    batch, step = PACK(EXAMPLES), a_step(number=3, total=10)
    anchors = sample_anchors(batch, step, 24, loss.draft.eligible)
    ours, _ = run_batch(loss, batch, loss.prepare_batch(batch, step))

    reference, blocks = Reference(loss.draft, loss.target.embedding_weight, loss.target.output_weight), []
    for example, found in zip(EXAMPLES, anchors, strict=True):
        (text,), ids = example.documents, torch.from_numpy(example.documents[0].ids)[None]
        loss.target.model.config._attn_implementation = "sdpa"
        states = loss.target.model.model(ids, output_hidden_states=True).hidden_states
        layer_states = torch.cat([states[layer + 1][0] for layer in loss.draft.architecture.target_layer_ids], dim=1)
        blocks += [
            reference.block(text.ids.tolist(), text.targets, layer_states, states[-1][0], a) for a in found.tolist()
        ]
    base_share = 1 - 2 / 5 if "domino" in overrides else 0
    settings = check(Config, settings_of(*overrides.split())).loss
    plain = objective(settings, blocks, examples=len(EXAMPLES), base_share=base_share)

    assert_close(ours, plain, rtol=1e-5, atol=0)
    parameters = loss.trainable()
    assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(plain, parameters), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def dspark():
    return build("loss=dspark", "loss.num_layers=2")


def states(loss, batch, anchors, layer_states):
    inputs = loss.prepare_anchored(batch, [np.array(found, np.int64) for found in anchors], a_step()).inputs
    return loss.slot_states(inputs, layer_states)


@pytest.mark.parametrize("collator", [PACK, PaddedCollator(999)], ids=["packed", "padded"])
def test_a_block_sees_only_its_document_before_its_anchor(dspark, collator):
    batch, anchors = collator(EXAMPLES[:2]), [[5, 60], [3, 10, 12, 20]]
    start, block = batch.spans[1].start, 3  # the block anchored at 10 of the second document
    layer_states = dspark.target.features(batch).layer_states
    before = states(dspark, batch, anchors, layer_states)[block]

    hidden_from_it = torch.ones(len(layer_states), dtype=torch.bool)
    hidden_from_it[start : start + 10] = False
    other_layer_states = torch.where(hidden_from_it[:, None], torch.randn_like(layer_states), layer_states)
    other_ids = (batch.input_ids + 1).flatten()
    other_ids[start + 10] -= 1
    other_batch = dataclasses.replace(batch, input_ids=other_ids.view_as(batch.input_ids))
    assert torch.equal(states(dspark, other_batch, anchors, other_layer_states)[block], before)
    assert_close(states(dspark, batch, [[], [10, 11]], layer_states)[0], before)

    layer_states[start + 9] += 1
    assert not torch.allclose(states(dspark, batch, anchors, layer_states)[block], before, atol=1e-3)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("collator", [PACK, PaddedCollator(999)], ids=["packed", "padded"])
@pytest.mark.parametrize(
    "overrides", ["loss=dspark loss.num_layers=2 loss.sliding_window=9 loss.sliding_layers=[1]", "loss=eagle3"]
)
def test_flex_attention_gives_the_same_states(overrides, collator):
    loss, batch, anchors = build(*overrides.split()), collator(EXAMPLES[:3]), [[0, 5, 60, 68], [], [3, 4]]
    with torch.no_grad():
        layer_states = loss.target.features(batch).layer_states
        grouped = states(loss, batch, anchors, layer_states)
        loss.flex.enabled = True
        assert_close(states(loss, batch, anchors, layer_states), grouped, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", ["dspark", "domino", "dflash", "dflash2", "eagle3"])
def test_no_tensor_holds_more_logits_than_a_chunk(method):
    loss, widest = build(f"loss={method}", "loss.chunk_size=16", "loss.num_anchors=64"), []
    vocabulary = loss.draft.architecture.vocab_size
    batch = PACK(EXAMPLES[:2])
    prepared = loss.prepare_batch(batch, a_step())

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if not operator.is_view and isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,):
                widest.append(result.numel() // vocabulary)
            return result

    with Watch():
        run_batch(loss, batch, prepared)[0].backward()
    assert max(widest) <= 16 < len(prepared.inputs.blocks.slots.indices) / 5


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 12), st.integers(0, 5))
def test_anchors_are_distinct_sorted_and_eligible(mask, count, epoch):
    batch = SingleCollator()([TextExample(3, (document([1] * len(mask), mask),))])
    (anchors,) = sample_anchors(batch, a_step(epoch=epoch), count, adjacent_targets)
    eligible = [position for position in range(len(mask) - 1) if mask[position] and mask[position + 1]]
    assert anchors.tolist() == sorted(set(anchors.tolist()) & set(eligible))
    assert len(anchors) == min(count, len(eligible))


def test_anchors_follow_the_example_and_the_epoch_and_cover_all_positions():
    examples = random_examples([21, 21], target_share=1)

    def draw(offered, **step):
        return [found.tolist() for found in sample_anchors(PACK(offered), a_step(**step), 5, adjacent_targets)]

    first, second = draw(examples)
    assert draw(examples[1:], number=9) == [second] != [first]
    assert draw(examples, seed=1)[0] != first
    counts = np.bincount(np.concatenate([draw(examples[:1], epoch=epoch)[0] for epoch in range(400)]))
    assert len(counts) == 20
    assert 70 < counts.min() <= counts.max() < 130


def test_a_method_may_narrow_the_eligible_positions(dspark, monkeypatch):
    monkeypatch.setattr(type(dspark.draft), "eligible", lambda self, targets: np.arange(len(targets)) == 4)
    assert dspark.prepare_batch(PACK(EXAMPLES[:2]), a_step()).inputs.blocks.anchors.tolist() == [4, 74]


def test_data_without_any_anchor_is_refused_before_the_weights_load(tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"input_ids": [5] * 8, "loss_mask": [0, 1] * 4}] * 3)
    with pytest.raises(UserError, match=r"a\.jsonl has no anchor"):
        prepare_data(check(Config, settings_of(data)), World())


def test_dominos_base_loss_fades_and_is_absent_from_evaluation():
    domino = build("loss=domino", "loss.lambda_base=0.8", "loss.lambda_base_decay=0.45").draft
    assert [domino.base_share(a_step(number, total=10)) for number in (1, 2, 5, 10)] == pytest.approx([0.8, 0.6, 0, 0])
    assert domino.base_share(a_step(1, training=False)) == 0


@pytest.mark.parametrize(
    ("draft_layers", "target_layers", "expected"),
    [(5, 36, (1, 9, 17, 25, 33)), (1, 30, (15,)), (5, 4, (1,)), (1, 2, (0,)), (3, 9, (1, 4, 6))],
)
def test_default_target_layers(draft_layers, target_layers, expected):
    assert choose_target_layers(None, spread_layers(draft_layers, target_layers), target_layers) == expected


def test_the_mask_token_is_the_first_that_exists():
    class Tokenizer(list):
        mask_token_id, pad_token_id, eos_token_id, unk_token_id = None, None, 7, 8

    tokenizer = Tokenizer(range(10))
    assert [choose_mask_token(asked, tokenizer, size) for asked, size in ((3, 12), (None, 12), (None, 10))] == [
        3,
        10,
        7,
    ]


def test_the_draft_vocabulary_counts_targets_only():
    text = document([9, 9, 9, 9, 7, 7, 5, 8, 8], [0, 0, 0, 0, 1, 1, 1, 1, 1])
    assert most_frequent_targets(ListDataset([TextExample(0, (text,))]), 10, 4).tolist() == [0, 5, 7, 8]


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"tie_word_embeddings": True}), ("qwen2", {}), ("mistral", {"sliding_window": 8}), ("gpt2", {})],
)
def test_each_family_of_target_trains(tmp_path, family, changes):
    model = save_family(tmp_path, family, **changes)
    numbers = train(settings_of(model, "train.steps=6", "optim.lr=3e-3", "data.eval_max_examples=2")).numbers
    assert numbers[-1]["eval/loss"] < numbers[0]["eval/loss"]


@pytest.mark.parametrize("fused", [False, True], ids=["chunked", "fused"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 4.0}),
        ("phi", {}),
        *(pytest.param(family, {}, marks=pytest.mark.slow) for family in ("gemma3", "qwen3_5", "gpt_oss", "mamba2")),
    ],
)
def test_the_teacher_is_the_targets_own_distribution(tmp_path, family, changes, fused):
    model = family_model(family, **changes).eval()
    if (bias := model.lm_head.bias) is not None:
        bias.data.normal_()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    overrides = f"model.name='{tmp_path}'", "collator=padded", "loss.num_anchors=6", "loss.target_layer_ids=[1]"
    loss, batch, step = build(*overrides), SingleCollator()(EXAMPLES[1:2]), a_step()
    loss.fused_head.enabled = fused
    with torch.compiler.set_stance("force_eager"):
        ours, _ = run_batch(loss, batch, loss.prepare_batch(batch, step))

    states, (text,) = [], EXAMPLES[1].documents
    decoder_layers(model)[1].register_forward_hook(lambda _layer, _inputs, output: states.append(output[0]))
    logits = model(input_ids=batch.input_ids, use_cache=False).logits[0].detach()
    matrices = model.get_input_embeddings().weight, model.lm_head.weight
    reference = Reference(loss.draft, *matrices, teacher=lambda given: given)
    anchors = sample_anchors(batch, step, 6, adjacent_targets)[0].tolist()
    blocks = [reference.block(text.ids.tolist(), text.targets, states[0], logits, anchor) for anchor in anchors]
    plain = objective(check(Config, settings_of(*overrides)).loss, blocks, examples=1)
    assert_close(ours, plain, rtol=1e-5, atol=0)
    parameters = list(loss.parameters())
    assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(plain, parameters), rtol=1e-4, atol=1e-5)


def test_a_target_with_a_narrow_embedding_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot be a draft's target: its embedding and output"):
        build(save_family(tmp_path, "opt", word_embed_proj_dim=16), "collator=padded")


def test_heads_and_norms_can_learn_faster_than_the_backbone():
    loss = build("loss=domino", "loss.head_lr_scale=8")
    names = {weight: name for name, weight in loss.draft.named_parameters()}
    scales = {
        names[weight]: group.lr_scale(a_step()) for group in loss.parameter_groups() for weight in group.parameters
    }
    assert scales.keys() == set(names.values())
    wanted = {"fc.weight": 1, "layers.0.mlp.up_proj.weight": 1, "embed_proj.2.weight": 8, "norm.weight": 8}
    assert wanted.items() <= scales.items()
