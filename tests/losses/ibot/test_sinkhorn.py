import pytest
import torch
from torch.testing import assert_close

from harness.losses.ibot.sinkhorn import sinkhorn
from tests.losses.ibot.ranks import centre_after, on_ranks, sinkhorn_in_group, sinkhorn_of_own_rows

SPLITS = {"equal": [30, 30, 30], "unequal": [70, 19, 1], "one-empty": [55, 0, 35], "two-empty": [0, 0, 90]}


def logits_of(rows, prototypes=40, scale=1.0):
    return scale * (2 * torch.rand(rows, prototypes, generator=torch.Generator().manual_seed(0)) - 1)


def plain(logits, temperature, iterations=3):
    """The definition, in float64 and in logarithms."""
    log_q = logits.double() / temperature
    for _ in range(iterations):
        log_q = log_q.log_softmax(0).log_softmax(1)
    return log_q.exp().float()


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    def parts(sizes):
        return logits_of(sum(sizes)).split(sizes)

    jobs = {"none": (sinkhorn_of_own_rows, parts([0, 0, 0]), 0.04, 3)}  # first: the others show that all went on
    jobs |= {name: (sinkhorn_of_own_rows, parts(sizes), 0.04, 3) for name, sizes in SPLITS.items()}
    jobs |= {"group": (sinkhorn_in_group, parts(SPLITS["unequal"]), 0.04, [0, 1])}
    jobs |= {"centre": (centre_after, parts(SPLITS["one-empty"]), 0.9)}
    return on_ranks(3, jobs, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("split", SPLITS)
def test_ranks_together_get_a_plain_sinkhorn_over_all_rows(three_ranks, split):
    assert [tuple(part.shape) for part in three_ranks[split]] == [(rows, 40) for rows in SPLITS[split]]
    assert_close(torch.cat(three_ranks[split]), plain(logits_of(90), 0.04), rtol=1e-4, atol=1e-6)


def test_a_call_that_is_empty_everywhere_raises_everywhere(three_ranks):
    assert ["every rank has none" in message for message in three_ranks["none"]] == [True] * 3
    with pytest.raises(ValueError, match="every rank has none"):
        sinkhorn(torch.zeros(0, 5), 0.04)


def test_only_the_ranks_of_a_group_count(three_ranks):
    assert_close(torch.cat(three_ranks["group"][:2]), plain(logits_of(90)[:89], 0.04), rtol=1e-4, atol=1e-6)


def test_the_centre_weighs_rows_not_ranks(three_ranks):
    for centre in three_ranks["centre"]:
        assert_close(centre, 0.1 * logits_of(90).mean(0))
        assert torch.equal(centre, three_ranks["centre"][0])


@pytest.mark.parametrize("iterations", [1, 3, 50])
@pytest.mark.parametrize("scale", [1, 4, 100, 1e6])
def test_large_logits_do_not_overflow(scale, iterations):
    logits = logits_of(64, scale=scale)
    logits[3] -= 6 * scale
    logits[:, 5] -= 6 * scale
    ours = sinkhorn(logits, 0.04, iterations)
    assert_close(ours.sum(1), torch.ones(64))
    if iterations < 50:
        assert_close(ours, plain(logits, 0.04, iterations), rtol=1e-3, atol=1e-5)


def test_the_largest_finite_logits_give_distributions():
    assert_close(sinkhorn(torch.tensor([[3e38, 3e38], [-3e38, -3e38]]), 0.04), torch.full((2, 2), 0.5))


def test_a_matrix_of_many_tiles():
    logits = logits_of(150, prototypes=5000)
    assert_close(sinkhorn(logits, 0.07), plain(logits, 0.07), rtol=1e-4, atol=1e-8)


def test_the_input_is_overwritten_only_on_request():
    logits = logits_of(8).requires_grad_()
    targets = sinkhorn(logits, 0.04)
    assert torch.equal(logits, logits_of(8))
    assert not targets.requires_grad
    assert sinkhorn(logits, 0.04, overwrite=True).data_ptr() == logits.data_ptr()
    assert torch.equal(logits, targets)


def test_half_precision_logits_give_float32_targets_even_under_autocast():
    logits = logits_of(8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(sinkhorn(logits, 0.04, overwrite=True), plain(logits, 0.04), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("arguments", [(torch.zeros(3), 0.04), (torch.zeros(2, 2), 0), (torch.zeros(2, 2), 0.04, 0)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="must"):
        sinkhorn(*arguments)
