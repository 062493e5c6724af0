import pytest
import torch
from torch.testing import assert_close

from harness.losses.chunks import argmax, softmax_


@pytest.mark.parametrize("width", [1, 300, 4096, 4097, 50257])
def test_argmax_finds_the_first_maximum_wherever_it_is(width):
    values = torch.randn(40, width, generator=torch.Generator().manual_seed(0)).round()  # with many ties
    values[0, -1] = values[1, 0] = values[2, width // 2] = 99
    values[3] = -torch.inf
    assert torch.equal(argmax(values), values.argmax(dim=1, keepdim=True))


def test_a_label_whose_probability_underflows_keeps_its_cross_entropy():
    logits = torch.tensor([[0.0, 200.0, 200.0]])
    scores = softmax_(logits, labels=torch.tensor([[0]]))
    assert_close(logits, torch.tensor([[0.0, 0.5, 0.5]]))
    assert [part.item() for part in scores] == pytest.approx([200.6931, 1, 0.5])
