"""`loss.copy_init`."""

from types import SimpleNamespace

import pytest
import torch

from harness.errors import UserError
from harness.losses.draft.decoding.proposer import Proposer
from harness.losses.draft.methods.induction import induction_weights
from harness.losses.draft.proposal import TargetWeights
from harness.run.spec import load_config
from tests.losses.draft.small import propose, random_draft

VOCABULARY, HIDDEN = 300, 128


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("kind", ["eagle3", "eagle3.1", "eagle3_normed"])
@torch.no_grad()
def test_an_untrained_draft_continues_a_repeated_text(kind, is_tied):
    target = SimpleNamespace(vocab_size=VOCABULARY, hidden_size=HIDDEN, num_hidden_layers=3)
    draft = random_draft(kind, target, head_dim=64, rope_theta=1e6)
    embedding = torch.randn(VOCABULARY, HIDDEN) + torch.randn(HIDDEN)  # real ones share a mean
    output = embedding if is_tied else embedding[:, torch.randperm(HIDDEN)]

    def features(ids):
        """An early layer that knows its token, and a far larger one that does not."""
        return torch.cat([0.1 * embedding[ids], 30 * torch.randn(len(ids), HIDDEN)], dim=1)

    def share_copied():
        text, weights = torch.randperm(VOCABULARY)[:30].tolist(), TargetWeights.for_tokens(None, embedding, output)
        repeats = [text + text[:length] for length in range(2, len(text))]
        found = [propose(Proposer(draft, weights, 64), features(ids[:-1]), ids, 0, 1).tokens[0] for ids in repeats]
        return sum(token == right for token, right in zip(found, text[2:], strict=True)) / len(found)

    draft.initialise()
    draft.own_output.copy_(output)
    assert share_copied() < 0.1
    sample = torch.randint(VOCABULARY, (8 * HIDDEN,))
    given = induction_weights(draft.architecture, features(sample), sample, embedding, output)
    assert not draft.load_state_dict(dict(given), strict=False).unexpected_keys
    assert share_copied() > 0.3  # by chance, 1 in 300


def test_it_is_refused_beside_a_warm_start():
    with pytest.raises(UserError, match="both give the initial weights"):
        load_config(["model=tiny", "loss=eagle3", "loss.copy_init=true", "loss.warm_start=draft"])
