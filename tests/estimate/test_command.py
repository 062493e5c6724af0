"""`harness estimate` on the tiny model."""

import json

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.utils.flop_counter import FlopCounterMode

from harness.cli.main import main
from harness.errors import UserError
from harness.estimate.step import estimate
from harness.losses.policy.sft import SftLoss
from harness.models.tiny import tiny_config, tiny_model
from harness.run.spec import load_config
from tests.support.launch import ROOT

SFT = ["loss=sft", "model=tiny"]
WEIGHT_BYTES = 4 * sum(parameter.numel() for parameter in tiny_model().parameters())


def sized(*overrides, ranks=1):
    return estimate(load_config([*SFT, *overrides]), ranks)


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["estimate", *map(str, arguments)])
    return ended.value.code, capsys.readouterr()


def test_a_config_file_is_all_that_it_reads(tmp_path, capsys):
    tiny_config().save_pretrained(tmp_path)
    code, output = command(capsys, "--json", "experiment=sft_chat", f"model.name='{tmp_path}'")
    found = json.loads(output.out)
    assert (code, found["fits"], found["remedy"], found["precision"]) == (0, True, None, "bfloat16")
    assert found["peak_bytes"] == sum(found["parts"].values())
    assert [found["parts"][part] for part in ("weights", "optimiser")] == pytest.approx(
        [WEIGHT_BYTES, 2 * WEIGHT_BYTES], 1e-3
    )
    assert [sync["line"].split(":")[0] for sync in found["host_syncs"]] == ["harness/engine/metrics.py"]
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_chosen_optimisers_state_is_counted(ranks):
    muon = sized("optim=muon", "parallel=fsdp", "data.max_length=16", ranks=ranks)
    embeddings = 2 * 4 * 260 * 64
    assert muon.parts["optimiser"] == pytest.approx((WEIGHT_BYTES + embeddings) / ranks, 0.02)
    assert ("all_to_all" in muon.collective_bytes) == (ranks > 1)


def test_flops_are_those_that_torch_counts_for_the_plain_model():
    found, model = sized("loader.batch_size=5", "loader.micro_batch_size=1", "data.max_length=100"), tiny_model()
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 100, dtype=torch.int64)).logits[:, :-1].sum().backward()
    recomputed_scores = 4 * 2 * 100 * 100 * 64  # by the flash kernel's backward
    assert found.flops == pytest.approx(5 * (counter.get_total_flops() + recomputed_scores), rel=0.005)


@pytest.mark.parametrize(("device", "grows"), [("cuda", False), ("cpu", False), ("npu", True)])
def test_operators_do_not_grow_with_documents_where_attention_is_one_call(device, grows):
    few, many = (
        sized(f"train.device={device}", f"loader.batch_size={count}", f"data.max_length={512 // count}").operators
        for count in (2, 16)
    )
    assert many - few == (14 * 4 * 2 if grows else 0)  # documents, layers, forward and backward


def test_collectives_are_counted_over_all_micro_batches():
    five = ["loader.batch_size=20", "loader.micro_batch_size=1", "data.max_length=16"]
    ddp, hsdp = (sized(*five, *layout, ranks=4) for layout in ([], ["parallel=hsdp", "parallel.shard_size=2"]))
    assert ddp.collective_bytes == pytest.approx({"all_reduce": WEIGHT_BYTES}, rel=1e-3)
    assert ddp.parts["gradients"] == WEIGHT_BYTES  # none beside DDP's buckets
    gathered = 5 * (WEIGHT_BYTES - 2 * 260 * 64 * 2)  # twice in bfloat16, but for the embedding and output matrices
    expected = {"all_gather": gathered, "reduce_scatter": 5 * WEIGHT_BYTES, "all_reduce": WEIGHT_BYTES / 2}
    assert hsdp.collective_bytes == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "sync",
    [
        lambda labels: labels.sum().item(),
        lambda labels: labels.tolist(),
        lambda labels: labels.cpu().numpy(),
        lambda labels: bool(labels.any()),
        lambda labels: torch.ones(3).to(labels.device),
        lambda labels: torch.tensor([1.0], device=labels.device),
        lambda labels: labels[[0, 1]],
    ],
)
def test_a_host_sync_is_named_by_its_line(sync, monkeypatch):
    forward = SftLoss.score
    monkeypatch.setattr(SftLoss, "score", lambda loss, inputs: (sync(inputs.labels), forward(loss, inputs))[1])
    found = sized("loader.batch_size=3", "loader.micro_batch_size=1").host_syncs
    assert {"line": f"tests/estimate/test_command.py:{sync.__code__.co_firstlineno} in <lambda>", "count": 3} in found
    assert len(found) == 2


def test_a_shape_that_depends_on_values_is_refused_by_its_line(monkeypatch):
    monkeypatch.setattr(SftLoss, "score", lambda _, inputs: inputs.labels.nonzero())
    with pytest.raises(UserError, match=r"test_command\.py:\d+ .* depends on values"):
        sized()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("megabytes", "start", "ranks", "overrides"),
    [
        (20, [], 2, ["loader.micro_batch_size=2", "collator.max_tokens=1024"]),
        (7, [], 2, ["loss.activation_checkpointing=true", "loader.micro_batch_size=1", "collator.max_tokens=512"]),
        (2.6, ["data.max_length=4"], 2, ["parallel=fsdp"]),
        (1.4, ["data.max_length=4"], 4, ["parallel=fsdp"]),
    ],
)
def test_what_does_not_fit_gets_the_cheapest_overrides_that_do(megabytes, start, ranks, overrides, capsys):
    job = [*SFT, "loader.batch_size=8", *(start or ["data.max_length=512"])]
    code, output = command(capsys, "--json", "--ranks", 2, "--memory", megabytes / 1000, *job)
    found = json.loads(output.out)
    assert (code, found["fits"]) == (1, False)
    assert (found["remedy"]["ranks"], found["remedy"]["overrides"]) == (ranks, overrides)
    code, output = command(capsys, "--ranks", ranks, "--memory", megabytes / 1000, *job, *overrides)
    assert (code, "It fits" in output.out) == (0, True)


def test_when_nothing_fits_it_says_so(capsys):
    code, output = command(capsys, "--memory", 0.0001, "loss=dspark", "model=tiny")
    assert (code, "No layout, micro-batch or number of ranks" in output.out) == (1, True)


def test_groups_that_do_not_divide_the_ranks_are_refused(capsys):
    code, output = command(capsys, "--ranks", 6, *SFT, "parallel=hsdp", "parallel.shard_size=4")
    assert (code, "Set parallel.shard_size to 2 or 3 or 6" in output.err) == (2, True)


def test_hsdp_needs_the_size_of_its_groups(capsys):
    code, output = command(capsys, "--ranks", 16, *SFT, "parallel=hsdp")
    assert (code, "Add parallel.shard_size" in output.err) == (2, True)


def test_an_example_longer_than_a_rank_s_share_of_tokens_counts_in_full():
    by_tokens = sized("data.max_length=4096", "loader=tokens", "loader.tokens=4096", "parallel=fsdp", ranks=8)
    by_examples = sized("data.max_length=4096", "loader.batch_size=8", "parallel=fsdp", ranks=8)
    assert (by_tokens.peak_bytes, by_tokens.flops) == (by_examples.peak_bytes, by_examples.flops)
    assert by_tokens.collective_bytes == by_examples.collective_bytes


def test_a_huge_step_is_scaled_and_not_made():
    assert sized("loader.batch_size=100000000").micro_batches == 50_000_000


def test_fsdp_never_sees_a_call_without_arguments(monkeypatch):
    """On an accelerator, torch 2.11 fails on one."""
    seen, before = [], FSDPState._root_pre_forward
    monkeypatch.setattr(FSDPState, "_root_pre_forward", lambda *call: seen.append(call[2]) or before(*call))
    sized("parallel=fsdp", ranks=2)
    assert seen
    assert all(seen)


@pytest.mark.slow
def test_an_adapter_and_a_sharded_teacher_are_counted(capsys):
    job = ["--config-dir", str(ROOT / "examples/own/conf"), "loss=distil", "model=tiny", "loss.teacher=builtin:tiny"]
    found = []
    for changes in ([], ["adapter=lora", "loss.shard_teacher=true"]):
        with pytest.raises(SystemExit, match="0"):
            main(["estimate", "--json", "--ranks", "4", *job, *changes])
        found.append(json.loads(capsys.readouterr().out))
    whole, lean = found
    assert lean["parts"]["gradients"] < whole["parts"]["gradients"] / 2
    assert "all_gather" in lean["collective_bytes"].keys() - whole["collective_bytes"].keys()
