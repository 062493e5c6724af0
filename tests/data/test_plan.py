"""The loader's invariants, for 1 to 64 ranks."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.data.batch import Batch, Collator
from harness.data.collators import PackedCollator, PaddedCollator, SingleCollator
from harness.data.deal import deal
from harness.data.loader import Loader
from harness.data.loader_config import LoaderConfig
from harness.data.plan import Plan
from harness.errors import UserError
from tests.support.text import ListDataset, random_examples

LONGEST = 30


def loader_config(batch_size=None, tokens=None, micro_batch_size=None, prefetch=0):
    return LoaderConfig("tokens" if tokens else "examples", batch_size, tokens, micro_batch_size, True, prefetch)


lengths = st.lists(st.integers(2, LONGEST), min_size=1, max_size=80)
step_sizes = st.builds(loader_config, batch_size=st.integers(1, 100)) | st.builds(
    loader_config, tokens=st.integers(LONGEST, 400)
)
collators = st.sampled_from([SingleCollator(), PaddedCollator(50), PackedCollator(20, False), PackedCollator(64, True)])


def load_epoch(dataset, collator, config, ranks, seed=0):
    """[rank][step] -> share"""
    plan = Plan(dataset.lengths, config, seed)
    return [list(Loader(dataset, collator, config, rank, ranks).iterate(plan.epoch(0))) for rank in range(ranks)]


def trained(shares_by_rank):
    """Per step, what the collators really took, over all ranks."""
    return [
        sorted(index for share in shares for batch in share.batches for index in batch.index.tolist())
        for shares in zip(*shares_by_rank, strict=True)  # strict: all ranks run equally many steps
    ]


@given(lengths, step_sizes, collators, st.integers(1, 64), st.none() | st.integers(1, 5), st.integers(0, 99))
def test_each_example_once_in_steps_that_ignore_the_layout(sizes, config, collator, ranks, micro_batch, seed):
    dataset = ListDataset(random_examples(sizes))
    shares = load_epoch(dataset, collator, dataclasses.replace(config, micro_batch_size=micro_batch), ranks, seed)
    steps = trained(shares)

    assert sorted(itertools.chain(*steps)) == list(range(len(sizes)))
    assert steps == trained(load_epoch(dataset, SingleCollator(), config, 1, seed))
    assert steps == [sorted(share.indices) for share in shares[-1]]
    batches = [batch for rank in shares for share in rank for batch in share.batches]
    assert max(len(batch.index) for batch in batches) <= (micro_batch or len(sizes))
    assert sum(batch.counts()["tokens"] for batch in batches) == sum(sizes)


@given(lengths, st.integers(LONGEST, 400))
def test_what_does_not_fit_the_budget_opens_the_next_step(sizes, budget):
    sizes = np.array(sizes)
    steps = [sizes[step.positions] for step in Plan(sizes, loader_config(tokens=budget), 0).epoch(0)]
    assert all(step.sum() <= budget for step in steps)
    assert all(step.sum() + following[0] > budget for step, following in itertools.pairwise(steps))


@given(lengths, step_sizes, st.integers(1, 3))
def test_nothing_crosses_an_epoch(sizes, config, epochs):
    plan = Plan(np.array(sizes), config, 0)
    steps = list(plan.steps(plan.steps_in(epochs)))
    for epoch in range(epochs):
        assert sorted(itertools.chain(*(step.positions for step in steps if step.epoch == epoch))) == list(
            range(len(sizes))
        )
    assert steps[-1].epoch == epochs - 1


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_packing_keeps_the_batch_size_and_the_tail(ranks):
    """Other packers shrink the step to what fits, and drop or repeat the last examples."""
    dataset = ListDataset(random_examples(np.random.default_rng(0).integers(20, 200, 1003), documents=2))
    steps = trained(load_epoch(dataset, PackedCollator(512, False), loader_config(batch_size=32), ranks))
    assert list(map(len, steps)) == [32] * 31 + [11]


def test_a_position_in_the_run_continues_on_another_rank_count():
    dataset, config = ListDataset(random_examples(range(2, 103))), loader_config(batch_size=8)
    plan = Plan(dataset.lengths, config, 0)

    def part(ranks, start, stop):
        loaders = (Loader(dataset, PackedCollator(128, False), config, rank, ranks) for rank in range(ranks))
        return trained([list(each.iterate(itertools.islice(plan.steps(13), start, stop))) for each in loaders])

    assert sorted(itertools.chain(*part(2, 0, 5), *part(4, 5, None))) == list(range(101))


def test_seeds_and_epochs_give_unrelated_orders():
    plans = [Plan(np.ones(50, np.int64), loader_config(batch_size=50), seed) for seed in range(3)]
    assert len({tuple(next(plan.epoch(epoch)).positions) for plan in plans for epoch in range(3)}) == 9


@given(lengths, st.integers(1, 64))
def test_dealing_is_never_worse_than_longest_first(sizes, ranks):
    greedy = [0] * ranks
    for size in sorted(sizes, reverse=True):
        greedy[greedy.index(min(greedy))] += size
    shares = [[sizes[position] for position in share] for share in deal(np.arange(len(sizes)), np.array(sizes), ranks)]
    assert max(map(sum, shares)) <= max(greedy)
    assert all(share == sorted(share, reverse=True) for share in shares)


uneven = st.lists(st.sampled_from([0, 0.05, 0.5, 1, 1]), min_size=2, max_size=9).filter(any)


@given(
    lengths,
    uneven,
    st.none() | st.integers(1, 5),
    st.sampled_from([PaddedCollator(50), PackedCollator(64, False)]),
    st.booleans(),
)
def test_any_shares_load_each_example_once_within_the_limits(sizes, shares, most, collator, equal_passes):
    dataset, config = ListDataset(random_examples(sizes)), loader_config(len(sizes), micro_batch_size=most)
    taken = []
    for rank, share in enumerate(shares):
        loader = Loader(dataset, collator, config, rank, len(shares), equal_passes=equal_passes)
        loader.shares.set(1, shares)
        (own,) = loader.iterate(Plan(dataset.lengths, config, 0).steps(1))
        assert share or not own.batches
        assert all(batch.input_ids.numel() <= collator.max_tokens for batch in own.batches)
        assert all(len(batch.index) <= (most or len(sizes)) for batch in own.batches)
        taken += [index for batch in own.batches for index in batch.index.tolist()]
    assert sorted(taken) == sorted(own.indices)


@given(st.lists(st.integers(2, LONGEST), min_size=60, max_size=80), st.floats(0.2, 0.9))
def test_ranks_with_uneven_shares_would_finish_together(sizes, share):
    first, second = (
        sum(sizes[each] for each in hand) for hand in deal(np.arange(len(sizes)), np.array(sizes), 2, [1, share])
    )
    assert max(first, second / share) <= 1.005 * sum(sizes) / (1 + share) + max(sizes)


class TakesAll(Collator):
    def __call__(self, offered):
        return Batch(index=torch.tensor([example.index for example in offered]))


def micro_batches(collator, rank, shares, **options):
    dataset, config = ListDataset(random_examples([10] * 18)), loader_config(18)
    loader = Loader(dataset, collator, config, rank, 2, **options)
    loader.shares.set(1, shares)
    return [len(batch.index) for batch in next(loader.iterate(Plan(dataset.lengths, config, 0).steps(1))).batches]


def test_without_a_limit_no_micro_batch_outgrows_an_equal_share():
    assert [micro_batches(TakesAll(), 0, shares) for shares in (None, [2, 1])] == [[9], [9, 3]]


def test_where_ranks_meet_in_every_pass_a_small_share_is_spread_over_all_of_them():
    collator = PackedCollator(40, False)
    assert micro_batches(collator, 1, [2, 1]) == [4, 2]
    assert [micro_batches(collator, rank, [2, 1], equal_passes=True) for rank in (0, 1)] == [[4, 4, 4], [2, 2, 2]]


def test_dealing_goes_by_tokens_with_ties_by_position():
    assert deal(np.array([4, 3, 2, 1, 0]), np.array([3, 9, 3, 3, 1]), 2) == [[1, 4], [0, 2, 3]]


def test_a_swap_mends_what_longest_first_leaves_uneven():
    assert deal(np.arange(5), np.array([3, 3, 2, 2, 2]), 2) == [[2, 3, 4], [0, 1]]


def test_an_example_over_the_budget_is_refused():
    with pytest.raises(UserError, match=r"loader.tokens=10 .* Set loader.tokens=11"):
        Plan(np.array([4, 11]), loader_config(tokens=10), 0)


class Choosing(Collator):
    def __init__(self, choose):
        self.choose = choose

    def __call__(self, offered):
        return Batch(index=self.choose([example.index for example in offered]))


def test_what_a_users_collator_leaves_is_offered_again():
    every_other = Choosing(lambda offered: torch.tensor(offered[::2]))
    steps = trained(load_epoch(ListDataset(random_examples([5] * 9)), every_other, loader_config(batch_size=9), 2))
    assert steps == [list(range(9))]


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda offered: torch.tensor([]), "took none"),
        (lambda offered: offered, "1-D tensor"),
        (lambda offered: torch.tensor(offered[0]), "1-D tensor"),
        (lambda offered: torch.tensor([77]), "offered examples only"),
        (lambda offered: torch.tensor(offered[:1] * 2), "each once"),
    ],
)
def test_a_collator_that_breaks_the_contract_is_named(choose, message, prefetch):
    with pytest.raises(UserError, match=f"Choosing.*{message}"):
        load_epoch(ListDataset(random_examples([5] * 4)), Choosing(choose), loader_config(4, prefetch=prefetch), 1)


def test_prefetching_runs_a_bounded_way_ahead_and_changes_nothing():
    dataset, planned = ListDataset(random_examples(range(2, 30))), []
    config = loader_config(batch_size=3, prefetch=2)
    steps = (planned.append(step) or step for step in Plan(dataset.lengths, config, 0).epoch(0))
    shares = Loader(dataset, SingleCollator(), config, 0, 1).iterate(steps)
    first = next(shares)
    assert len(planned) == 3
    assert trained([[first, *shares]]) == trained(load_epoch(dataset, SingleCollator(), loader_config(3), 1))
