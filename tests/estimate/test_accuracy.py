"""The estimate against what real runs allocate, alone and on gloo ranks. Run as a script, this is the worker."""

import gc
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from harness.config.check import check
from harness.distributed.rendezvous import join_world
from harness.distributed.world import World
from harness.estimate.step import estimate
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from tests.support.allocations import AllocatorEvents, LiveStorages
from tests.support.launch import run_ranks, write_lines
from tests.support.scenarios import settings_of

pytestmark = pytest.mark.slow

TEXT = "loader.batch_size=8 loader.micro_batch_size=2 data.eval_fraction=0"
RUNS = {  # weights and activations each dominate some
    "sft": f"loss=sft data.max_length=128 {TEXT}",
    "sft-short": f"loss=sft data.max_length=8 {TEXT}",
    "sft-bf16": f"loss=sft data.max_length=128 train.precision=bf16 loss.activation_checkpointing=true {TEXT}",
    "dpo": f"loss=dpo data.max_length=128 {TEXT}",
    "dspark": f"loss=dspark data.max_length=128 loss.num_anchors=32 loss.num_layers=2 {TEXT}",
    "ibot": "loss=ibot model=vit_mini loader.batch_size=16",
    "ibot-accumulating": "loss=ibot model=vit_mini loader.batch_size=32 loader.micro_batch_size=4",
}
CASES = [f"{name}/{parallel}" for name in RUNS for parallel in ("ddp", "fsdp")]


def config_of(case, *overrides):
    name, parallel = case.split("/")
    return check(Config, settings_of(*RUNS[name].split(), f"parallel={parallel}", "loader.prefetch=0", *overrides))


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("accuracy"), np.random.default_rng(0)

    def text(length):
        return "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), length))

    write_lines(folder / "text.jsonl", [{"input_ids": rng.integers(4, 260, 128).tolist()} for _ in range(16)])
    write_lines(
        folder / "pairs.jsonl", [{"prompt": text(1), "chosen": text(150), "rejected": text(150)} for _ in range(16)]
    )
    run_ranks(2, __file__, folder)
    alone = {(case, 1): _measure(case, folder, World()) for case in CASES[::2]}
    return alone | {(case, 2): peak for case, peak in json.loads((folder / "peaks.json").read_text()).items()}


@pytest.mark.parametrize(("case", "ranks"), [*((case, 1) for case in CASES[::2]), *((case, 2) for case in CASES)])
def test_the_peak_is_within_a_tenth_of_what_is_allocated(measured, case, ranks):
    estimated = estimate(config_of(case), ranks).peak_bytes
    print(f"{case} on {ranks}: {estimated / measured[case, ranks]:.3f} of {measured[case, ranks]:,} bytes")
    assert estimated == pytest.approx(measured[case, ranks], rel=0.1)


def _measure(case, folder, world):
    file = {"ibot": None, "dpo/": "pairs.jsonl"}.get(case[:4], "text.jsonl")
    config = config_of(case, *[f"data.path='{folder / file}'", "data.overlong=truncate"] if file else [])
    context = prepare_data(config, world)
    shares = list(context.training.loader.iterate(context.training.plan.steps(3)))
    with AllocatorEvents() if world.size == 1 else LiveStorages() as allocations:
        trainer = build_trainer(config, context)
        for number in (1, 2, 3):
            gc.collect()
            allocations.reset_peak()
            trainer.train_step(number, iter([shares.pop(0)]))
    return allocations.peak


if __name__ == "__main__":
    with join_world("cpu", 120) as ranks:
        peaks = {case: max(ranks.gather(_measure(case, Path(sys.argv[1]), ranks))) for case in CASES}
        if ranks.is_main:
            Path(sys.argv[1], "peaks.json").write_text(json.dumps(peaks))
