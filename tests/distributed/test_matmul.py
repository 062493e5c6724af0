"""oneDNN's products are right on any x86 processor, though only some gain by them."""

import os
from itertools import product

import pytest
import torch
from torch.testing import assert_close

from harness.distributed import matmul
from harness.distributed.matmul import ONEDNN_MATMUL
from tests.support.scenarios import settings_of, train

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
CPU = torch.device("cpu")


@pytest.fixture
def calls(monkeypatch):
    """Enables the path for small products too, and lists those that reach oneDNN."""
    assert ONEDNN_MATMUL.problem(CPU, torch.float32) is None
    seen, real = [], matmul._product
    monkeypatch.setattr(matmul, "_product", lambda left, right: seen.append(left.shape) or real(left, right))
    monkeypatch.setattr(matmul, "_MIN_MULTIPLIES", 0)
    monkeypatch.setattr(matmul, "_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(ONEDNN_MATMUL, "enabled", True)
    torch.manual_seed(0)
    return seen


def layouts(rows, columns):
    return [torch.randn(rows, columns), torch.randn(columns, rows).T, torch.randn(rows + 1, 2 * columns)[1:, ::2]]


@pytest.mark.parametrize(("rows", "columns"), [(20, 700), (700, 20), (700, 40), (300, 300), (1, 40), (0, 40)])
def test_every_form_and_layout_gives_the_float64_product(calls, rows, columns):
    for left, right, total in product(layouts(rows, 33), layouts(33, columns), layouts(rows, columns)):
        exact, before, bias = (left.double() @ right.double()).float(), total.clone(), torch.randn(columns)
        found = [
            (left @ right, exact),
            (torch.addmm(bias, left, right), exact + bias),
            (torch.addmm(total, left, right, beta=0.5, alpha=2), 2 * exact + before / 2),
            (total.addmm_(left, right).clone(), exact + before),
            (torch.mm(left, right, out=total), exact),
            (total, exact),
            (torch.mm(left, right, out=torch.empty(0)), exact),
        ]
        for ours, expected in found:
            assert_close(ours, expected, rtol=0, atol=2e-5)
        assert (left @ right).is_contiguous()
    assert bool(calls) == (rows > 1)


def test_other_dtypes_and_wrong_shapes_are_left_to_torch(calls):
    left, right = torch.randn(40, 32), torch.randn(32, 40)
    assert (left.double() @ right.double()).dtype == torch.float64
    with torch.autocast("cpu"):
        assert (left @ right).dtype == torch.bfloat16
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert (left @ right).shape == (40, 40)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        left @ left
    assert not calls


@pytest.mark.parametrize("loss", ["sft", "ibot"])
def test_a_step_has_the_same_gradient_and_the_next_job_chooses_again(calls, monkeypatch, loss):
    monkeypatch.setattr(ONEDNN_MATMUL, "suits", lambda kind, dtype: True)
    job = [f"loss={loss}", "train.steps=1", "data.eval_max_examples=2", "loader.batch_size=4"]
    job += ["loss.probe.steps=0", "data.bank_max_examples=8"] * (loss == "ibot")
    fast, made = train(settings_of(*job)), len(calls)
    plain = train(settings_of(*job, "train.fast_paths=false"))
    assert len(calls) == made > 10
    assert (fast.gradients[0] - plain.gradients[0]).norm() < 1e-5 * plain.gradients[0].norm()


def test_the_cache_of_kernels_is_bounded_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "7")
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    matmul.reset_onednn()
    assert (os.environ["LRU_CACHE_CAPACITY"], os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"]) == ("7", "32")
