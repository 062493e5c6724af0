"""The preference losses against open-instruct and TRL."""

import json

import pytest
import torch
from torch.testing import assert_close

from harness.data.collators import PackedCollator, PaddedCollator
from harness.data.examples import TextExample
from harness.data.text.load import load_text_data
from harness.losses.policy.base import TargetTokens
from harness.losses.policy.dpo import Pairs
from harness.losses.policy.head import token_scores
from harness.models.head import OutputHead
from harness.models.language_model import LanguageModel
from harness.models.source import ModelSource
from harness.run.spec import load_config
from tests.support.oracles import ORACLES, TOLERANCE
from tests.support.text import document, loss_settings

pytestmark = pytest.mark.oracle

LOSSES = json.loads((ORACLES / "dpo" / "losses.json").read_text())
PAIRS = json.loads((ORACLES / "dpo" / "smollm2_pairs.json").read_text())
COLLATORS = ["padded", "packed", "fixed"]
COUNT = len(LOSSES["input_ids"]) // 2
ORDER = [pair + side * COUNT for pair in range(COUNT) for side in (0, 1)]  # the file has all chosen first
SIDES = ("chosen", "rejected")


def collate(kind, examples):
    tokens = sum(len(text.ids) for example in examples for text in example.documents)
    return (PaddedCollator(10**6) if kind == "padded" else PackedCollator(tokens + 13, kind == "fixed"))(examples)


def labelled(ids, labels):
    return document(ids, [label != -100 for label in labels])


DOCUMENTS = [labelled(ids, labels) for ids, labels in zip(LOSSES["input_ids"], LOSSES["labels"], strict=True)]
EXAMPLES = [TextExample(pair, (DOCUMENTS[pair], DOCUMENTS[pair + COUNT])) for pair in range(COUNT)]


def score(logits, targets):
    """With the identity as output matrix, the hidden states are the logits."""
    rows = torch.zeros(targets.batch.input_ids.numel(), logits[0].shape[1])
    for span, number in zip(targets.batch.spans, ORDER, strict=True):
        rows[span.where] = logits[number]
    return token_scores(
        rows[targets.sources], OutputHead(torch.eye(rows.shape[1])), targets.labels, chunk_size=5, collision=True
    )


@pytest.mark.parametrize("collator", COLLATORS)
@pytest.mark.parametrize("case", LOSSES["cases"], ids=lambda case: case["variant"])
def test_loss_rewards_and_gradient(case, collator):
    keys = ("variant", "beta", "label_smoothing", "gamma_beta_ratio", "sft_weight")
    objective = loss_settings("dpo", **{key: case[key] for key in keys if key in case}).objective()
    targets = TargetTokens.of(collate(collator, EXAMPLES))
    logits = [torch.tensor(rows, requires_grad=True) for rows in LOSSES["policy_logits"]]
    reference = targets.per_document(
        score([torch.tensor(rows) for rows in LOSSES["reference_logits"]], targets).log_prob
    )
    assert_close(reference, torch.tensor(LOSSES["reference_logp_sum"])[ORDER], **TOLERANCE)
    assert targets.counts.tolist() == [LOSSES["target_counts"][number] for number in ORDER]

    pairs = Pairs(targets, reference.view(-1, 2) * (case["variant"] != "simpo"))
    terms, metrics = objective(score(logits, targets), pairs)
    loss = sum(terms[name] / total for name, total in objective.denominators(targets).items())
    loss.backward()

    assert_close(loss, torch.tensor(case["loss"]), **TOLERANCE)
    assert_close(
        [part.grad for part in logits], [torch.tensor(rows) for rows in case["grad_policy_logits"]], **TOLERANCE
    )
    sums = {
        "preference": case.get("pair_losses"),
        "reward_chosen": case.get("chosen_rewards"),
        "reward_rejected": case.get("rejected_rewards"),
        "logp_chosen": LOSSES["policy_logp_sum"][:COUNT],
        "logp_rejected": LOSSES["policy_logp_sum"][COUNT:],
    }
    for name, values in sums.items():
        if values is not None:
            assert_close(metrics[name].numerator, torch.tensor(values).sum(), rtol=1e-4, atol=1e-4)
    if "chosen_rewards" in case:
        wins = sum(a > b for a, b in zip(case["chosen_rewards"], case["rejected_rewards"], strict=True))
        assert metrics["reward_accuracy"] == (wins, COUNT)


def test_the_packed_row():
    batch = collate("packed", [TextExample(number, (text,)) for number, text in enumerate(DOCUMENTS)])
    expected = {name: torch.tensor(value).flatten().tolist() for name, value in LOSSES["packed"].items()}
    assert batch.input_ids[0].tolist() == expected["input_ids"]
    assert batch.position_ids[0].tolist() == expected["position_ids"]
    assert batch.input_ids.where(batch.predicted, -100)[0].tolist() == expected["labels"]
    assert [span.start for span in batch.spans] + [sum(batch.segments)] == expected["cu_seq_lens"]


@pytest.fixture(scope="module")
def smollm2():
    return ModelSource(load_config([]).model)


def read(records, tokenizer, folder, *, pairs):
    path = folder / "records.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    data = load_config([f"data.path='{path}'", "data.eval_fraction=0"]).data
    dataset = load_text_data(data, tokenizer, pairs=pairs).train
    return [dataset[position] for position in range(len(dataset))]


def reply(record, side):
    return [{"role": "assistant", "content": record[side]["content"]}]


@pytest.mark.parametrize("collator", COLLATORS)
def test_real_pairs_from_text_to_log_probabilities(smollm2, tmp_path, collator):
    records = [{"prompt": each["prompt"], **{side: reply(each, side) for side in SIDES}} for each in PAIRS["records"]]
    examples = read(records, smollm2.tokenizer, tmp_path, pairs=True)
    expected = [record[side] for record in PAIRS["records"] for side in SIDES]
    for text, wanted in zip((text for example in examples for text in example.documents), expected, strict=True):
        assert text.ids.tolist() == wanted["input_ids"]
        assert text.targets.tolist() == [label != -100 for label in wanted["labels"]]

    targets = TargetTokens.of(collate(collator, examples))
    model = LanguageModel.load(smollm2, torch.float32, torch.device("cpu"), packs=True)
    with torch.no_grad():
        sums = targets.per_document(token_scores(*targets.head_inputs(model), chunk_size=None).log_prob)
    assert_close(sums, torch.tensor([wanted["logp_sum"] for wanted in expected]), atol=1e-3, rtol=0)


def test_real_chats_train_every_assistant_turn(smollm2, tmp_path):
    records = [{"messages": record["prompt"] + reply(record, "chosen")} for record in PAIRS["records"]]
    masks = [
        example.documents[0].targets.tolist() for example in read(records, smollm2.tokenizer, tmp_path, pairs=False)
    ]
    assert masks == [list(map(bool, record["chosen"]["assistant_mask"])) for record in PAIRS["records"]]
