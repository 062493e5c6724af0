"""SpecForge and speculators load our exports and give our logits."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from harness.losses.draft.decoding.proposer import Proposer, TargetWeights
from harness.losses.draft.export import export_draft
from tests.losses.draft.small import KINDS, local_source, random_draft, saved
from tests.support.launch import environment, run
from tests.support.peers import installed_peers

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
CASES = [
    *(("sglang", kind, None) for kind in KINDS),
    *(("speculators", kind, tokens) for kind in ("dflash", "dspark") for tokens in (None, [0, 2, 3, 7, 100, 263])),
]
ANCHOR = 9


@torch.no_grad()
def test_the_peers_give_our_logits(tmp_path):
    source = local_source(tmp_path / "target", "qwen3", head_dim=8, num_hidden_layers=4)
    model, context = source.causal_lm(torch.float32), list(range(20, 21 + ANCHOR))
    embedding, output = model.get_input_embeddings().weight, model.lm_head.weight
    ours = {}
    for layout, kind, tokens in CASES:
        (case := tmp_path / f"{layout}-{kind}-{bool(tokens)}").mkdir()
        draft = random_draft(kind, source.config, tokens=tokens)
        export_draft(saved(draft, case / "run"), layout, source, 9, case / "export")

        shape, states = draft.architecture, model(torch.tensor([context]), output_hidden_states=True).hidden_states
        layer_states = torch.cat([states[layer + 1][0, :ANCHOR] for layer in shape.target_layer_ids], dim=-1)
        proposer = Proposer(draft, TargetWeights.for_draft(draft, embedding, output), ANCHOR)
        proposal = proposer.propose(layer_states, context[-1], shape.proposals, 1.0, np.random.default_rng(0))
        ours[case] = proposal.probs[:, tokens or slice(None)].log()

        ids = torch.tensor(context + proposal.tokens + [0] * shape.block_size)
        states = torch.cat(model(ids[None], output_hidden_states=True).hidden_states)
        given = {"ids": ids, "anchor": torch.tensor(ANCHOR), "states": states, "embedding": embedding, "output": output}
        save_file(given, case / "given.safetensors")

    run([sys.executable, HERE / "peer_logits.py", *ours], env=environment(installed_peers(), HF_HUB_OFFLINE="1"))
    for case, expected in ours.items():
        theirs = load_file(case / "logits.safetensors")["logits"][-len(expected) :].log_softmax(-1)
        assert_close(theirs, expected, atol=1e-4, rtol=1e-4, msg=lambda words, case=case: f"{case.name}: {words}")
