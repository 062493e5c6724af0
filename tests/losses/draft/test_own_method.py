"""A draft method from the user's folder trains, verifies, decodes, resumes and is ranked."""

import json

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from harness.api import BlockDraft, Correction, Output
from harness.cli.main import main
from harness.config.compose import Composer
from harness.data.collators import PackedCollator
from harness.data.examples import TextExample
from harness.distributed.world import World
from harness.errors import UserError
from harness.losses.draft.decoding.decoder import DecodeOptions, SpeculativeDecoder
from harness.losses.draft.decoding.proposer import Proposer
from harness.losses.draft.files import check_shared_matrices, draft_from, load_draft, read_architecture, read_weights
from harness.losses.draft.proposal import TargetWeights
from harness.run.build import prepare_data
from harness.run.spec import load_config
from tests.losses.draft.small import propose
from tests.support.launch import ROOT, TRAIN, read_lines, run_ranks
from tests.support.text import a_step, document, random_examples, run_batch

PACK = PackedCollator(999, fixed_length=False)
CONF = str(ROOT / "examples" / "own" / "conf")
SMALL = ["model=tiny", "train.steps=4", "data.eval_max_examples=3", "loss.decode_tokens=8", "wandb.mode=disabled"]


def build(*overrides):
    config = load_config(["loss=trigram", "model=tiny", "loss.decode_prompts=0", *overrides], Composer(config_dir=CONF))
    torch.manual_seed(0)
    return config.loss.build(prepare_data(config, World()))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-draft")
    sweep = ["--config-dir", CONF, "-m", "loss=trigram,dflash", *SMALL, f"hydra.sweep.dir='{folder}'"]
    run_ranks(2, TRAIN, *sweep, "parallel=fsdp")
    return folder


@pytest.mark.slow
def test_it_is_ranked_beside_a_built_in_method(sweep):
    (ranking,) = json.loads((sweep / "sweep.json").read_text())["rankings"]
    assert sorted(row["name"] for row in ranking["rows"]) == ["loss=dflash", "loss=trigram"]


@pytest.mark.slow
def test_it_decodes_as_its_last_evaluation_did(sweep, capsys):
    main(["decode", "--json", str(sweep / "0"), "--max-new-tokens", "8"])
    result, last = json.loads(capsys.readouterr().out), read_lines(sweep / "0" / "metrics.jsonl")[-1]
    assert result["matches_target"]
    assert (result["accepted_length"], result["rounds"]) == (last["eval/accepted_length"], last["eval/decode_rounds"])


@pytest.mark.slow
def test_it_resumes_on_another_layout(sweep, tmp_path):
    run_ranks(
        1, TRAIN, "--config-dir", CONF, "loss=trigram", *SMALL, "train.stop_after=2", f"hydra.run.dir='{tmp_path}'"
    )
    run_ranks(1, TRAIN, f"resume='{tmp_path}'")
    ours, theirs = (read_lines(folder / "metrics.jsonl")[-1] for folder in (tmp_path, sweep / "0"))
    assert ours["eval/loss"] == pytest.approx(theirs["eval/loss"], rel=1e-4)


@pytest.mark.slow
def test_its_export_starts_a_run_but_never_chooses_code(sweep):
    assert not build(f"loss.warm_start='{sweep}/0'").draft.mix.weight.equal(build().draft.mix.weight)
    with pytest.raises(UserError, match=r"trigram\.TrigramDraft, a method of its author's own"):
        load_draft(sweep / "0" / "export")


@pytest.mark.slow
def test_it_verifies(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["verify", "--json", "--config-dir", CONF, "loss=trigram", "model=tiny", "loss.row_loss=kl"])
    assert json.loads(capsys.readouterr().out)["passed"]


@pytest.mark.parametrize("shift", ["true", "false"])
@torch.no_grad()
def test_the_example_proposes_from_what_it_trains(shift):
    loss, ids = build(f"loss.shift_label={shift}", "loss.loss_decay_gamma=null"), list(range(10, 20))
    draft, target = loss.draft, loss.target
    draft.correct.weight.mul_(50)

    def batch_of(ids):
        return PACK([TextExample(0, (document(ids),))])

    proposer = Proposer(draft, TargetWeights.for_tokens(None, target.embedding_weight, target.output_weight), 10)
    features, depths = target.features(batch_of(ids)).layer_states[:-1], draft.architecture.proposals
    tokens, probs, _ = propose(proposer, features, ids, 0, depths, 1.0, np.random.default_rng(0))
    batch = batch_of(ids + tokens)
    trained, _ = run_batch(loss, batch, loss.prepare_anchored(batch, [np.array([9])], a_step()))
    assert_close(trained, -probs[range(depths), tokens].log().mean())


class Plain(BlockDraft):
    """An objective in plain autograd, and a proposal that forgets a depth."""

    needs_teacher = True

    def __init__(self, architecture, rank, soft: bool = False):
        super().__init__(architecture)
        self.soft = soft

    def objective(self, batch):
        wanted = batch.teacher_logits().softmax(dim=1) if self.soft else batch.labels
        rows = cross_entropy(batch.logits(batch.at_slots(batch.hidden)), wanted, reduction="none")
        return Output({"tokens": (batch.weights * rows).sum()}, {})

    def propose(self, hidden, proposal):
        super().propose(hidden[:, 1:], proposal)


@pytest.mark.parametrize(("soft", "row_loss"), [(False, "ce"), (True, "kl")])
def test_whole_logits_give_the_gradient_of_the_chunked_head(soft, row_loss):
    own = [f"loss._target_={__name__}.Plain", f"+loss.soft={soft}", "loss.draft_vocab_size=99"]
    loss, batch, gradients = build(*own, f"loss.row_loss={row_loss}"), PACK(random_examples([40, 9])), []
    for kind in (Plain, BlockDraft):
        loss.draft.__class__ = kind
        value, _ = run_batch(loss, batch, loss.prepare_batch(batch, a_step()))
        gradients.append(torch.autograd.grad(value, loss.trainable()))
    assert_close(*gradients, rtol=1e-4, atol=1e-6)


def test_a_proposal_of_the_wrong_length_is_named():
    loss = build(f"loss._target_={__name__}.Plain")
    with pytest.raises(UserError, match=r"Plain\.propose drew 6 tokens for 7 depths"):
        SpeculativeDecoder(loss.draft, loss.target.model).speculate([5, 6], DecodeOptions(4), np.random.default_rng(0))


class HeadOnly(BlockDraft):
    def __init__(self, architecture, rank):
        super().__init__(architecture)
        self.lm_head = torch.nn.Linear(architecture.hidden_size, architecture.output_size, bias=False)
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def objective(self, batch):
        hidden = batch.at_slots(batch.hidden).detach()
        return batch.token_loss(hidden, Correction(self.scale * hidden, self.lm_head.weight))


def test_a_head_may_train_alone_and_have_any_name(tmp_path):
    loss, batch = build(f"loss._target_={__name__}.HeadOnly"), PACK(random_examples([9]))
    run_batch(loss, batch, loss.prepare_batch(batch, a_step()))[0].backward()
    assert loss.draft.lm_head.weight.grad.any()

    loss.export(loss.state_dict(), tmp_path)
    shape = read_architecture(tmp_path, own=loss.config.head())
    loaded = draft_from(shape, read_weights(tmp_path, shape))
    check_shared_matrices(tmp_path, loaded, loss.target.embedding_weight, loss.target.output_weight)
    assert (loaded.scale, loaded.lm_head.weight.equal(loss.draft.lm_head.weight)) == (0.5, True)


def test_a_built_in_method_is_no_base_class():
    with pytest.raises(UserError, match=r"must subclass harness\.api\.BlockDraft"):
        build(
            "loss._target_=harness.losses.draft.methods.dpace.DPace",
            "~loss.rank",
            "+loss.alpha=1",
            "+loss.weighting=full",
        )
