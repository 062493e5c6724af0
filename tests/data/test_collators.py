import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.data.collators import PackedCollator, PaddedCollator, SingleCollator
from harness.data.examples import TextExample
from harness.errors import UserError
from tests.support.text import document, random_examples

COLLATORS = [SingleCollator(), PaddedCollator(64), PackedCollator(64, False), PackedCollator(64, True)]


@given(st.sampled_from(COLLATORS), st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(1, 2))
def test_a_batch_holds_a_prefix_of_the_offer_unchanged(collator, lengths, documents):
    offered = random_examples(lengths, documents=documents)
    batch = collator(offered)
    taken = offered[: len(batch.index)]

    assert batch.index.tolist() == [example.index for example in taken] != []
    assert batch.input_ids.numel() == sum(batch.segments) <= 64
    for span, text in zip(batch.spans, (text for example in taken for text in example.documents), strict=True):
        assert batch.input_ids.flatten()[span.where].tolist() == text.ids.tolist()
        assert batch.loss_mask.flatten()[span.where].tolist() == text.targets.tolist()
        assert batch.position_ids.flatten()[span.where].tolist() == list(range(span.length))
    assert batch.loss_mask.sum() == sum(text.targets.sum() for example in taken for text in example.documents)


def test_fixed_length_padding_is_its_own_last_segment_and_id_zero_can_be_a_target():
    pair = TextExample(7, (document([5, 0, 0]), document([5, 6], [0, 1])))
    batch = PackedCollator(8, fixed_length=True)([pair])
    assert batch.segments == [3, 2, 3]
    assert batch.predicted[0].tolist() == [False, True, True, False, True, False, False, False]
    assert batch.counts() == {"sequences": 2, "tokens": 5, "targets": 3, "padding": 3}
    assert torch.equal(batch.index, torch.tensor([7]))


def test_an_example_longer_than_the_row_gets_its_own_unless_the_length_is_fixed():
    offered = random_examples([20, 3])
    assert PackedCollator(8, fixed_length=False)(offered).input_ids.shape == (1, 20)
    assert PaddedCollator(8)(offered).input_ids.shape == (1, 20)
    with pytest.raises(UserError, match=r"Set collator\.max_tokens=20"):
        PackedCollator(8, fixed_length=True)(offered)


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), min_size=1, max_size=8))
def test_a_packed_row_runs_each_distinct_beginning_exactly_once(documents):
    batch = PackedCollator(64, False)([TextExample(index, (document(ids),)) for index, ids in enumerate(documents)])
    beginnings = [tuple(ids[: end + 1]) for ids in documents for end in range(len(ids))]
    ran = batch.shared.distinct if batch.shared else torch.arange(len(beginnings))
    assert len(ran) == len(set(beginnings)) == len(beginnings) - batch.repeats
    assert [beginnings[position] for position in batch.expand_shared(ran)] == beginnings
