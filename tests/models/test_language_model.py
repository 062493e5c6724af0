import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from harness.data.collators import PackedCollator, PaddedCollator
from harness.data.examples import TextExample
from harness.errors import UserError
from harness.models import packing
from harness.models.language_model import LanguageModel
from tests.support.families import family_model
from tests.support.text import document, random_examples

EXAMPLES = random_examples([17, 9, 2])


def wrapped(family, **changes):
    return LanguageModel(family_model(family, **changes), family)


@pytest.mark.parametrize("collator", [PaddedCollator(99), PackedCollator(99, False), PackedCollator(40, True)], ids=str)
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {"head_dim": 16}), ("mistral", {"sliding_window": 5}), ("gpt2", {})],
)
def test_a_batched_document_gets_the_logits_it_gets_alone(family, changes, collator):
    model, alone = wrapped(family, **changes).train(), family_model(family, **changes).eval()
    model.check(packs=True)
    batch = collator(EXAMPLES)
    logits = model(batch) @ model.output_weight.T
    for span, example in zip(batch.spans, EXAMPLES, strict=True):
        expected = alone(torch.from_numpy(example.documents[0].ids)[None]).logits[0]
        assert_close(logits[span.where], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 3}), ("gpt2", {})])
def test_a_common_beginning_runs_once_and_changes_no_state_or_gradient(family, changes):
    documents = [[5, 6, 7, 8, 9, 1, 2], [4, 6, 7], [5, 6, 7, 8, 9, 3], [5, 6, 1, 8], [5, 6, 7, 8, 9, 3], [5]]
    examples = [TextExample(index, (document(ids),)) for index, ids in enumerate(documents)]
    model, widths, found = wrapped(family, **changes), [], []
    model.check_packing()
    model.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: widths.append(ids[0].numel()))
    pull = torch.randn(27, model.config.hidden_size)
    for batch in (PackedCollator(99, False)(examples), PaddedCollator(99)(examples)):
        states = torch.cat([model(batch)[span.where] for span in batch.spans])
        found.append((states, torch.autograd.grad((states * pull).sum(), list(model.model.base_model.parameters()))))
    assert widths[0] == 13
    assert_close(*found, atol=1e-4, rtol=1e-3)


def test_packed_attention_costs_the_sum_of_the_documents_squares(monkeypatch):
    model, pairs, attend = wrapped("llama"), [], packing.sdpa_attention_forward
    model.check_packing()

    def counting(module, query, key, *rest, **options):
        pairs.append(query.shape[2] * key.shape[2])
        return attend(module, query, key, *rest, **options)

    monkeypatch.setattr(packing, "sdpa_attention_forward", counting)
    model(PackedCollator(99, False)(EXAMPLES))
    assert sum(pairs) == len(model.layers) * (17**2 + 9**2 + 2**2)


@pytest.mark.parametrize(("family", "changes"), [("bloom", {}), ("lfm2", {})])
def test_the_probe_refuses_a_model_that_would_leak(family, changes):
    with pytest.raises(UserError, match=r"cannot use collator=packed.*Use collator=padded"):
        wrapped(family, **changes).check_packing()


def test_a_packed_batch_needs_the_probe():
    with pytest.raises(UserError, match="packs = True"):
        wrapped("llama")(PackedCollator(99, False)(EXAMPLES))


def test_flops_follow_each_documents_length_and_match_a_count():
    model = wrapped("llama", attn_implementation="eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        for example in EXAMPLES:
            model(PaddedCollator(99)([example]))
    uneven, even = (PaddedCollator(99)(random_examples(lengths)) for lengths in ([17, 1], [9, 9]))
    assert model.forward_flops(PaddedCollator(99)(EXAMPLES)) == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert model.forward_flops(uneven, with_padding=True) > model.forward_flops(uneven) > model.forward_flops(even)
