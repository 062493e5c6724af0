"""Every draft method against the numbers of SpecForge and DeepSpec."""

import json
from functools import cached_property

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from harness.data.collators import PackedCollator, PaddedCollator
from harness.data.examples import TextExample
from harness.losses.draft.decoding.decoder import DecodeOptions, SpeculativeDecoder
from harness.losses.draft.files import load_draft
from harness.losses.draft.loss import DraftLoss
from harness.losses.draft.target import Target
from harness.models.language_model import LanguageModel
from tests.losses.draft.reference import Reference
from tests.support.oracles import ORACLES, TOLERANCE
from tests.support.text import a_step, document, loss_settings, run_batch

pytestmark = pytest.mark.oracle

CASES = sorted(path.parent.name for path in (ORACLES / "drafts").glob("*/case.json"))
COLLATORS = {"padded": PaddedCollator(10**6), "packed": PackedCollator(10**6, fixed_length=False)}
SETTINGS_IN_A_CASE = ("loss_decay_gamma", "ce_weight", "l1_weight", "confidence_weight", "lambda_base", "dpace_alpha")
METRIC_OF_TERM = {"ce": "ce", "l1": "l1", "confidence": "confidence", "final": "ce", "base": "base_ce"}


class Case:
    def __init__(self, name):
        folder = ORACLES / "drafts" / name
        self.facts = json.loads((folder / "case.json").read_text())
        self.inputs, self.expected = (load_file(folder / f"{part}.safetensors") for part in ("inputs", "expected"))
        self.draft = load_draft(folder)
        lengths = self.inputs["attention_mask"].sum(dim=1).tolist()
        self.examples = [
            TextExample(row, (document(self.inputs["input_ids"][row, :n], self.inputs["loss_mask"][row, :n]),))
            for row, n in enumerate(lengths)
        ]
        self.keep = self.inputs["keep"].bool()
        self.anchors = [row[kept].numpy() for row, kept in zip(self.inputs["anchors"], self.keep, strict=True)]

    @cached_property
    def target(self):
        model = LanguageModel(AutoModelForCausalLM.from_pretrained(ORACLES / "drafts" / "target"), "oracle")
        model.check_packing()
        return Target(model, self.draft.architecture.target_layer_ids, needs_last_state=True)

    def loss(self, **changes):
        given = {key: self.facts[key] for key in SETTINGS_IN_A_CASE if key in self.facts}
        settings = loss_settings(self.facts["method"], **given, **changes)
        weights, self.draft = self.draft.state_dict(), settings.new_draft(self.draft.architecture)
        self.draft.load_state_dict(weights)
        return DraftLoss(self.draft, self.target, settings)

    def prepare(self, loss, collator="padded"):
        batch = COLLATORS[collator](self.examples)
        return batch, loss.prepare_anchored(batch, self.anchors, a_step())

    def named(self, prefix):
        return {name.removeprefix(prefix): value for name, value in self.expected.items() if name.startswith(prefix)}


@pytest.fixture(params=CASES)
def case(request):
    return Case(request.param)


def test_the_set_is_there():
    assert any(name.startswith("dspark") for name in CASES)


@pytest.mark.parametrize(("collator", "chunk_size"), [("padded", None), ("packed", 7)])
def test_loss_metrics_and_every_gradient(case, collator, chunk_size):
    loss = case.loss(chunk_size=chunk_size)
    batch, prepared = case.prepare(loss, collator)
    value, metrics = run_batch(loss, batch, prepared)
    value.backward()

    assert_close(value, case.expected["loss"], **TOLERANCE)
    assert_close(
        {name: weight.grad for name, weight in case.draft.named_parameters()}, case.named("grad."), **TOLERANCE
    )
    assert prepared.denominators["tokens"] == pytest.approx(case.expected["term.denominator"].item(), rel=1e-4)
    for term, expected in case.named("term.").items():
        if term in METRIC_OF_TERM:
            assert_close(torch.tensor(metrics[METRIC_OF_TERM[term]]), expected, **TOLERANCE)
    for name, expected in case.named("metric.").items():
        names = [f"{name}_{slot + 1}" for slot in range(len(expected))] if expected.ndim else [name]
        assert_close(torch.tensor([metrics.get(each, 0.0) for each in names]), expected.flatten(), **TOLERANCE)


def test_features_states_and_labels(case):
    loss = case.loss()
    batch, prepared = case.prepare(loss)
    blocks, real = prepared.inputs.blocks, case.inputs["attention_mask"].bool()
    features = case.target.features(batch)
    in_batch = real[:, : batch.input_ids.shape[1]].flatten()
    supervised = case.expected["supervised"].bool()[case.keep]

    assert_close(features.layer_states[in_batch], case.inputs["target_features"][real], **TOLERANCE)
    assert_close(features.last[in_batch], case.inputs["target_last_hidden"][real], **TOLERANCE)
    assert_close(
        loss.slot_states(prepared.inputs, features.layer_states), case.expected["draft_hidden"][case.keep], **TOLERANCE
    )
    assert torch.equal(blocks.supervised, supervised)
    assert torch.equal(blocks.slots.labels, blocks.at_slots(case.expected["labels"][case.keep]))


def test_the_plain_reference_gives_the_logits(case):
    reference = Reference(case.draft, case.inputs["embed_weight"], case.inputs["lm_head_weight"])
    slots = [
        slot
        for row, ((text,), anchors) in enumerate(zip((e.documents for e in case.examples), case.anchors, strict=True))
        for anchor in anchors.tolist()
        for slot in reference.block(text.ids.tolist(), text.targets, case.inputs["target_features"][row], None, anchor)
    ]
    supervised = case.expected["supervised"].bool()
    assert_close(torch.stack([slot.logits for slot in slots]), case.expected["logits"][supervised], **TOLERANCE)
    if "confidence_logits" in case.expected:
        confidence = torch.stack([slot.confidence_logit for slot in slots])
        assert_close(confidence, case.expected["confidence_logits"][supervised], **TOLERANCE)


@pytest.mark.parametrize("weighting", ["cumulative", "continuation"])
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("dpace")])
def test_dpace_ablations(name, weighting):
    case = Case(name)
    loss = case.loss(dpace_weighting=weighting)
    value, _ = run_batch(loss, *case.prepare(loss))
    assert_close(value, case.expected[f"term.loss_{weighting}_only"], **TOLERANCE)


def test_the_trace_of_greedy_decoding(case):
    prompt, trace = case.inputs["decode_prompt"].flatten().tolist(), case.named("decode.")
    new_tokens = case.facts["decode_max_new_tokens"]
    # The peers run one more round when their last token is an anchor, as we do if asked for one token more.
    policy = DecodeOptions(new_tokens + 1, max_proposals=trace["proposals"].shape[1])
    decoded = SpeculativeDecoder(case.draft, case.target.model).speculate(prompt, policy, np.random.default_rng(0))

    assert prompt + decoded.tokens[:new_tokens] == trace["output_ids"].flatten().tolist()
    assert [each.anchor for each in decoded.rounds] == trace["anchor_positions"].tolist()
    assert [each.proposals for each in decoded.rounds] == trace["proposals"].tolist()
