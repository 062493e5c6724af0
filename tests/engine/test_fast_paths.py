"""Each fast path against its plain form, as far as a CPU can run it; and what happens when a probe fails."""

import contextlib
import logging

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

from harness.config.check import check
from harness.data.collators import PackedCollator
from harness.data.examples import Document, TextExample
from harness.distributed.device import FastPath, Simulation, choose_fast_paths, simulating
from harness.distributed.world import World
from harness.losses import kernels
from harness.losses.draft.attention import BlockSparseAttention
from harness.losses.draft.blocks import build_blocks
from harness.models import varlen
from harness.models.language_model import LanguageModel
from harness.models.packing import varlen_path
from harness.models.tiny import tiny_config, tiny_model
from harness.run.build import prepare_data
from harness.run.config import Config
from tests.losses.draft.small import random_draft
from tests.support.scenarios import settings_of, train
from tests.support.text import a_step

CPU = torch.device("cpu")
LIMITS = [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)]
HEADS = [
    "loss=sft",
    "loss=dpo loss.variant=wpo",
    "loss=dflash loss.draft_vocab_size=99",
    "loss=domino",
    "loss=dspark",
    "loss=dflash2 loss.row_loss=nla",
    "loss=eagle3 loss.train_lm_head=true",
    "loss=dspark loss.draft_vocab_size=99",
]


def head_of(overrides):
    config = check(Config, settings_of(*overrides.split()))
    return config.loss.build(prepare_data(config, World())).fused_head


def documents(*lengths):
    rng = np.random.default_rng(0)
    return [
        TextExample(index, (Document(rng.integers(4, 260, length), np.ones(length, np.bool_)),))
        for index, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("overrides", HEADS)
def test_a_fused_head_computes_what_the_plain_one_does(overrides, monkeypatch):
    path, given_to_kernels = head_of(overrides), []
    monkeypatch.setattr("harness.losses.kernels._with_any_rows", lambda each: given_to_kernels.append(each) or each)
    with torch.compiler.set_stance("force_eager"):
        for dtype, limit in LIMITS:
            assert path.difference(CPU, dtype) < limit
            assert any(getattr(each, "dtype", None) == dtype for each in given_to_kernels)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", ["loss=sft", "loss=domino", "loss=dspark", "loss=eagle3 loss.row_loss=lk"])
def test_a_run_with_compiled_heads_trains_as_the_plain_one(overrides):
    torch.compiler.reset()
    small = [*overrides.split(), "train.steps=3", "optim.lr=0", "data.eval_max_examples=2", "data.max_length=64"]
    plain = train(settings_of(*small, "loss.chunk_size=20", "train.fast_paths=false"))
    counters = torch._dynamo.utils.counters
    counters.clear()
    fast = train(settings_of(*small, "loss.chunk_size=20", "train.fast_paths=true", *sdpa_only(overrides)))
    assert 1 <= counters["stats"]["unique_graphs"] <= 2  # whatever the number of rows, but for a chunk of one
    assert not counters["graph_break"]
    for ours, theirs in zip(fast.gradients, plain.gradients, strict=True):
        assert 0 < (ours - theirs).norm() < 1e-5 * theirs.norm()
    for name in plain.numbers[3].keys() - {"time/step"}:
        assert fast.numbers[3][name] == pytest.approx(plain.numbers[3][name], rel=1e-4), name


def sdpa_only(overrides):
    return [] if "sft" in overrides else ["loss.attention=sdpa", "loss.decode_prompts=3"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cross_entropy_", "mixed_cross_entropy_", "distil_"])
def test_a_compiled_head_stores_few_copies_of_the_logits(name):
    torch.compiler.reset()
    rows, vocabulary = 64, 4096
    logits, other, teacher = (torch.randn(rows, vocabulary).bfloat16() for _ in range(3))
    labels, weights = torch.zeros(rows, 1, dtype=torch.int64), torch.ones(rows)
    arguments = {
        "cross_entropy_": (logits, labels, weights),
        "mixed_cross_entropy_": (logits, other, labels, weights, weights),
        "distil_": (logits, other, teacher, torch.arange(rows), None, labels, weights, weights),
    }[name]
    _, (code,) = torch._inductor.utils.run_and_get_code(getattr(kernels, name), *arguments)
    wide = [line for line in code.splitlines() if "empty_strided_cpu(" in line and f", {vocabulary})," in line]
    assert len(wide) <= 2 * (name == "distil_")  # q and p: a CPU's compiler stores any exponential that is used twice


@pytest.mark.parametrize(("dtype", "limit"), LIMITS)
def test_packed_attention_in_one_call_equals_a_call_per_document(dtype, limit):
    assert varlen_path(4, 2, 16).difference(CPU, dtype) < limit


@pytest.fixture
def flash_attention_on_a_cpu():
    """CUDA's kernel behind torch's `varlen_attn`, by its documented meaning."""

    def attend(query, key, value, starts, scale, left):
        position = torch.arange(len(query))
        document, behind = torch.bucketize(position, starts, right=True), position[:, None] - position
        seen = (document[:, None] == document) & (behind >= 0) & ((behind <= left) | (left < 0))
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[2] ** -0.5)
        return scores.masked_fill(~seen, -torch.inf).softmax(2), key, value

    def forward(query, key, value, starts, _, longest, *rest, scale=None, window_size_left=-1, **options):
        assert (starts.dtype, options["window_size_right"], longest) == (torch.int32, 0, starts.diff().max())
        probs, _, value = attend(query.float(), key.float(), value.float(), starts, scale, window_size_left)
        output = torch.einsum("hqk,khd->qhd", probs, value).to(query.dtype).contiguous()
        return output, torch.zeros(query.shape[1], len(query)), *(torch.empty(0) for _ in range(3))

    def backward(upstream, query, key, value, _, lse, starts, *rest, scale=None, window_size_left=-1, **options):
        heads, upstream = key.shape[1], upstream.float()
        probs, keys, values = attend(query.float(), key.float(), value.float(), starts, scale, window_size_left)
        pulled = torch.einsum("qhd,khd->hqk", upstream, values)
        scores = probs * (pulled - (probs * pulled).sum(2, keepdim=True)) * (scale or query.shape[2] ** -0.5)
        shared = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((scores, query.float()), (probs, upstream)))
        gradients = (
            torch.einsum("hqk,khd->qhd", scores, keys),
            *(each.unflatten(1, (heads, -1)).sum(2) for each in shared),
        )
        return tuple(each.to(query.dtype).contiguous() for each in gradients)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


def test_a_draft_layer_computes_the_same_on_an_accelerator_s_path():
    """There it repeats the key heads, and recomputes its norms and activations."""
    config = check(Config, settings_of("loss=dspark", "loss.num_layers=2"))
    loss, results = config.loss.build(prepare_data(config, World())), []
    inputs = loss.prepare_batch(PackedCollator(99, False)(documents(40, 30)), a_step()).inputs
    states = loss.target.features(inputs.batch).layer_states
    for device in (Simulation.CPU, Simulation.NPU):
        with simulating(device):
            output = loss.slot_states(inputs, states)
            results.append([output, *torch.autograd.grad(output[..., 0].sum(), list(loss.draft.layers.parameters()))])
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_call_for_cuda_has_the_right_layout_and_window(flash_attention_on_a_cpu):
    with simulating(Simulation.CUDA):
        assert 0 < varlen_path(4, 2, 16).difference(CPU, torch.bfloat16) < 2e-2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_layer_compiles_whole_and_for_any_number_of_documents(device, flash_attention_on_a_cpu):
    torch.compiler.reset()
    model, graphs = LanguageModel(tiny_model().bfloat16(), "tiny"), []
    model.varlen.enabled = True
    model.check_packing()
    batches = [PackedCollator(64, True)(documents(*lengths)) for lengths in ([30, 9], [20, 9, 8], [5] * 9, [7] * 5)]
    expected = model(batches[-1])
    layer = model.layers[0]
    layer.forward = torch.compile(layer.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with simulating(Simulation.CUDA) if device == "cuda" else contextlib.nullcontext():
        for batch in batches:
            (found := model(batch)).sum().backward()
    assert len(graphs) == 2  # the first shape, and then any
    assert_close(found, expected, atol=0.1, rtol=0.05)


@pytest.mark.parametrize(("block_size", "anchors"), [(7, 40), (16, 64), (4, 1)])
def test_the_block_mask_from_anchors_is_the_one_from_the_whole_mask(block_size, anchors):
    batch, rng = PackedCollator(1024, True)(documents(600, 290, 3)), np.random.default_rng(1)
    chosen = [np.sort(rng.permutation(span.length - 1)[:anchors]) for span in batch.spans]
    blocks = build_blocks(batch, chosen, block_size=block_size, shift=1, stop_at_non_target=False, gamma=None)
    masks = {"sliding_window": 300, "sliding_layers": (0,), "causal_layers": (0,)} if anchors == 64 else {}
    shape, slots = random_draft("dflash", tiny_config(), **masks).architecture, blocks.supervised.numel()
    ours = BlockSparseAttention(shape, blocks, batch.position_ids.flatten()).mask(0, slots, slots)
    theirs = create_block_mask(ours.mask_mod, None, None, *ours.seq_lengths, CPU)
    assert_close(ours.as_tuple()[2:10], theirs.as_tuple()[2:10])
    assert anchors != 40 or ours.full_kv_num_blocks.any()


@pytest.mark.parametrize(
    ("fast", "said"),
    [
        (lambda: torch.ones(3), None),
        (lambda: torch.ones(3) + 0.01, "differs"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: torch.full((3,), torch.nan), "differs"),
    ],
)
def test_a_path_that_fails_or_differs_is_named_and_left_off(fast, said, caplog):
    path = FastPath("the sum", lambda *_: [torch.zeros(1), fast() if path.enabled else torch.ones(3)])
    with caplog.at_level(logging.WARNING):
        choose_fast_paths([path], True, World(), torch.float32)
    assert path.enabled == (said is None)
    assert (said in caplog.text and "plain, slower form of the sum" in caplog.text) if said else not caplog.text


@pytest.mark.parametrize("loss", ["sft", "dflash"])
@pytest.mark.parametrize(("collator", "is_probed"), [("packed", True), ("padded", False)])
def test_packed_attention_is_probed_only_if_the_collator_packs(loss, collator, is_probed):
    config = check(Config, settings_of(f"loss={loss}", f"collator={collator}"))
    paths = config.loss.build(prepare_data(config, World())).fast_paths()
    assert ("packed attention" in [path.name for path in paths]) == is_probed


def test_a_run_whose_packed_attention_leaks_trains_with_the_plain_one(monkeypatch, caplog):
    small = ["loss=sft", "train.steps=1", "data.eval_max_examples=2"]
    plain, attend = train(settings_of(*small, "train.fast_paths=false")), varlen.attend
    monkeypatch.setattr(varlen, "attend", lambda q, k, v, starts, *rest: attend(q, k, v, starts[[0, -1]], *rest))
    assert torch.equal(train(settings_of(*small)).gradients[0], plain.gradients[0])
    assert "plain, slower form of packed attention" in caplog.text
