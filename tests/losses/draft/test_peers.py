"""SpecForge and speculators load our exports and give our logits, losses and gradients."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from harness.data.collators import SingleCollator
from harness.data.examples import TextExample
from harness.losses.draft.architecture import Eagle3Spec
from harness.losses.draft.decoding.proposer import Proposer
from harness.losses.draft.export import export_draft
from harness.losses.draft.loss import DraftLoss
from harness.losses.draft.proposal import TargetWeights
from harness.losses.draft.target import Target
from harness.models.language_model import LanguageModel
from tests.losses.draft.small import KINDS, local_source, propose, random_draft, saved
from tests.support.launch import ROOT, environment, run
from tests.support.peers import installed_peers
from tests.support.text import a_step, document, loss_settings

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
CASES = [
    *(("sglang", kind, None) for kind in KINDS if not kind.startswith(("eagle3", "dflash2"))),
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
        proposer = Proposer(draft, TargetWeights.for_tokens(draft.tokens, embedding, output), ANCHOR)
        proposal = propose(proposer, layer_states, context, 0, shape.proposals, 1.0, np.random.default_rng(0))
        ours[case] = proposal.probs[:, tokens or slice(None)].log()

        ids = torch.tensor(context + proposal.tokens + [0] * shape.block_size)
        states = torch.cat(model(ids[None], output_hidden_states=True).hidden_states)
        given = {"ids": ids, "anchor": torch.tensor(ANCHOR), "states": states, "embedding": embedding, "output": output}
        save_file(given, case / "given.safetensors")

    run([sys.executable, HERE / "peer_logits.py", *ours], env=environment(installed_peers(), HF_HUB_OFFLINE="1"))
    for case, expected in ours.items():
        theirs = load_file(case / "logits.safetensors")["logits"][-len(expected) :].log_softmax(-1)
        assert_close(theirs, expected, atol=1e-4, rtol=1e-4, msg=lambda words, case=case: f"{case.name}: {words}")


SUBSET = list(range(0, 264, 2))
WINDOW = {"sliding_window": 6, "sliding_layers": (0,)}
ALL_SLIDING = {"sliding_window": 6, "sliding_layers": (0, 1), "window_from_anchor": True}
TRAINING_CASES = [  # layout, kind, row loss, and changes to the draft
    ("sglang", "eagle3", "kl", {}),
    ("sglang", "eagle3", "kl", {"tokens": SUBSET, "head": Eagle3Spec(fc_norm=True)}),
    ("sglang", "dflash", "ce", {**WINDOW, "causal_layers": (0,)}),
    ("speculators", "eagle3", "kl", {}),
    ("speculators", "eagle3_normed", "lk", {"tokens": SUBSET}),
    ("speculators", "eagle3.1", "tv", {**WINDOW, "window_from_anchor": True}),
    ("speculators", "eagle3", "nla", {}),
    ("speculators", "dflash2", "kl", {}),
    ("speculators", "dflash2", "lk", ALL_SLIDING),
    ("speculators", "dflash", "kl", {**ALL_SLIDING, "causal_layers": (0, 1), "tokens": SUBSET}),
]


def our_loss(folder, source, layout, kind, row_loss, changes):
    """The weighted sum over slots, and its gradients. It leaves the peer's inputs in `folder`."""
    draft, rng = random_draft(kind, source.config, **changes), np.random.default_rng(0)
    export_draft(saved(draft, folder / "run"), layout, source, 9, folder / "export")
    model, shape = LanguageModel(source.causal_lm(torch.float32), "target"), draft.architecture
    target, ids = Target(model, shape.target_layer_ids, needs_last_state=True), rng.integers(264, size=40)
    taps, last = target.features(SingleCollator()([TextExample(0, (document(ids),))]))
    # The peers start a chain at every row. After such a prompt, each of their steps counts equally many.
    mask, anchors = (
        (np.arange(40) > 6) & (rng.random(40) < 0.8),
        np.arange(1, 40) if shape.lead else np.array([0, 8, 9, 30]),
    )
    settings = loss_settings(kind.partition("_")[0].removesuffix(".1"), row_loss=row_loss)
    case = {"steps": shape.block_size, "decay": settings.step_decay} if shape.lead else {"gamma": settings.gamma}
    if shape.lead and layout == "sglang":  # SpecForge trains the head, and skips a row whose best token it lacks
        draft.lm_head.requires_grad_()
        mask[1:] &= np.isin(model.logits(last).argmax(dim=1)[:-1], changes.get("tokens", range(264)))
    elif shape.lead:
        assert not draft.lm_head.weight.requires_grad

    loss, batch = DraftLoss(draft, target, settings), SingleCollator()([TextExample(0, (document(ids, mask),))])
    prepared = loss.prepare_anchored(batch, [anchors], a_step())
    (total := sum(loss(prepared.inputs).terms.values())).backward()
    case |= {"weight": prepared.denominators["tokens"], "slots": len(prepared.inputs.blocks.slots.labels)}
    (folder / "case.json").write_text(json.dumps({"layout": layout, "row_loss": row_loss, **case}))
    given = {"ids": ids, "mask": mask, "anchors": anchors, "taps": taps, "last": last}
    given |= {"embedding": target.embedding_weight, "output": target.output_weight}
    save_file({name: torch.as_tensor(each).contiguous() for name, each in given.items()}, folder / "given.safetensors")
    return {"loss": total, **{name: weight.grad for name, weight in draft.named_parameters() if weight.requires_grad}}


def test_the_peers_give_our_losses_and_gradients(tmp_path):
    source, ours = local_source(tmp_path / "target", "qwen3", head_dim=8, num_hidden_layers=4), {}
    for number, case in enumerate(TRAINING_CASES):
        (folder := tmp_path / f"{number}-{'-'.join(case[:3])}").mkdir()
        ours[folder] = our_loss(folder, source, *case)
    paths = installed_peers(), ROOT / "scripts" / "bench"
    run(
        [sys.executable, HERE / "peer_losses.py", *ours],
        env=environment(*paths, HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1"),
    )
    for folder, expected in ours.items():
        theirs = load_file(folder / "theirs.safetensors")
        assert theirs.keys() == expected.keys(), folder.name
        errors = {
            name: float((theirs[name] - each.detach()).norm() / theirs[name].norm()) for name, each in expected.items()
        }
        assert max(errors.values()) < 2e-5, (folder.name, errors)
