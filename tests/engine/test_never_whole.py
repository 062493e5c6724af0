"""Under FSDP and HSDP no rank ever holds a whole trained model, and the results and exports are DDP's.

Run as a script, this is the worker.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Dinov2Config, Dinov2Model

from harness.config.check import check
from harness.distributed.rendezvous import join_world
from harness.distributed.tensors import full_tensor
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from tests.support.families import save_family
from tests.support.launch import run_ranks
from tests.support.scenarios import settings_of

pytestmark = pytest.mark.slow

RANKS, DEPTH = 4, 8
MLP = 52  # no other axis has this length, and none of a shard


class MlpMatrices(TorchDispatchMode):
    """The peak of the bytes in live tensors that have the shape of a whole MLP weight, its gradient included."""

    def __init__(self, shapes):
        super().__init__()
        self.shapes, self.live, self.peak = shapes, {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in (*args, result):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.shape in self.shapes:
                self.live[StorageWeakRef(tensor.untyped_storage()), tensor.storage_offset()] = tensor.nbytes
                self.peak = max(self.peak, self.now())
        return result

    def now(self):
        """FSDP frees a storage by resizing it. A view counts as itself, not as its larger storage."""
        storages = {key: torch.UntypedStorage._new_with_weak_ptr(key[0].cdata) for key in self.live}
        self.live = {key: size for key, size in self.live.items() if storages[key] is not None}
        return sum(size for key, size in self.live.items() if storages[key].nbytes() >= size)


def run(settings, shapes, world, folder):
    config, numbers, matrices = check(Config, settings), [], MlpMatrices({torch.Size(shape) for shape in shapes})
    context = prepare_data(config, world)
    with matrices if shapes else nullcontext():
        trainer = build_trainer(config, context)
    start = {name: full_tensor(weight).clone() for name, weight in trainer.loss.state_dict().items()}
    folder.mkdir(exist_ok=True)
    observer = SimpleNamespace(on_step=lambda record: numbers.append(record.numbers))
    with matrices if shapes else nullcontext():
        trainer.fit([observer], lambda weights: trainer.loss.export(weights, folder))
    whole = sum(weight.nbytes for name, weight in start.items() if weight.shape in matrices.shapes)
    whole /= 1 + (config.loss.name == "ibot")  # one of its two networks
    return {"start": start, "numbers": numbers, "share": max(world.gather_all(matrices.peak)) / (whole or 1)}


def _work(folder):
    jobs, results = json.loads((folder / "jobs.json").read_text()), {}
    with join_world("cpu", 120) as world:
        for name, (settings, shapes) in jobs.items():
            results[name] = run(settings, shapes, world, folder / name)
        if world.is_main:
            torch.save(results, folder / "results.pt")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("never-whole")
    lines = (json.dumps({"text": f"{number} times seven is {7 * number}."}) for number in range(12))
    (folder / "text.jsonl").write_text("\n".join(lines))
    text = [f"data.path='{folder / 'text.jsonl'}'", "data.eval_fraction=0.25", "collator=padded"]
    dspark = ["loss=dspark", save_family(folder / "target", "llama", intermediate_size=MLP, num_hidden_layers=2), *text]
    dspark += [f"loss.num_layers={DEPTH}", "loss.target_layer_ids=[0]", "loss.num_anchors=2", "loss.block_size=3"]
    dspark += ["loss.decode_prompts=2", "loss.decode_tokens=6", "loss.draft_vocab_size=100", "loss.markov_rank=8"]
    ibot = ["loss=ibot", "loss.head={prototypes:48,hidden:24,bottleneck:16}", "loss.monitor_images=9"]
    ibot += ["data.eval_max_examples=3", "data.bank_max_examples=9", "loss.probe.steps=2", "loss.probe.views=1"]
    ibot += ["collator.local_crops=1", "loss.stochastic_depth=0.3"]
    vit = {"width": 26, "depth": DEPTH, "heads": 2, "mlp_ratio": 2, "image_size": 32, "patch_size": 8, "layer_scale": 1}
    new_vit = ["model=vit_mini", *(f"model.vit.{key}={value}" for key, value in vit.items())]
    sizes = {"hidden_size": 20, "num_hidden_layers": DEPTH, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    Dinov2Model(Dinov2Config(**sizes, use_swiglu_ffn=True)).save_pretrained(folder / "vit")
    moe = save_family(folder / "moe", "mixtral", intermediate_size=MLP, num_hidden_layers=DEPTH, num_local_experts=4)
    bf16 = ["train.precision=bf16", "optim.lr=0"]  # an update's last bit could change how a weight rounds
    cases = {
        "dspark": (dspark, [(MLP, 32), (32, MLP)]),
        "warm": ([*dspark, f"loss.warm_start='{folder / 'dspark-ddp'}'"], [(MLP, 32), (32, MLP)]),
        "ibot": ([*ibot, *new_vit], [(MLP, 26), (26, MLP)]),
        "pretrained": ([*ibot, f"model.name='{folder / 'vit'}'"], [(56, 20), (20, 56)]),
        "moe": (["loss=sft", moe, *text], [(4, 2 * MLP, 32), (4, 32, MLP)]),
        "dspark_bf16": ([*dspark, *bf16], []),
        "ibot_bf16": ([*ibot, *new_vit, *bf16], []),
    }
    jobs = {}
    for case, (overrides, shapes) in cases.items():
        sharded = ["parallel=hsdp", "parallel.shard_size=2"] if case in ("warm", "pretrained") else ["parallel=fsdp"]
        for layout, parallel in (("ddp", []), ("sharded", sharded)):
            settings = settings_of("train.steps=2", "loader.batch_size=3", "optim.lr=1e-4", *overrides, *parallel)
            jobs[f"{case}-{layout}"] = settings, shapes if parallel or case == "moe" else []
    (folder / "jobs.json").write_text(json.dumps(jobs))
    run_ranks(RANKS, "-m", "tests.engine.test_never_whole", folder)
    return folder, torch.load(folder / "results.pt")


FP32 = ["dspark", "warm", "ibot", "pretrained", "moe"]


@pytest.mark.parametrize("case", FP32)
def test_no_rank_holds_all_layers_at_any_time(launch, case):
    _, results = launch
    assert 0 < results[f"{case}-sharded"]["share"] < 0.7


def test_the_measure_sees_a_whole_model(launch):
    assert launch[1]["moe-ddp"]["share"] >= 1


@pytest.mark.parametrize("case", [*FP32, "dspark_bf16", "ibot_bf16"])
def test_the_start_and_the_results_are_those_of_ddp(launch, case):
    ours, theirs = (launch[1][f"{case}-{layout}"] for layout in ("sharded", "ddp"))
    assert_close(ours["start"], theirs["start"], rtol=0, atol=0)
    final = {"moe": "eval/loss", "ibo": "eval/linear_accuracy", "pre": "eval/linear_accuracy"}
    assert final.get(case[:3], "eval/accepted_length") in theirs["numbers"][-1]
    for step, expected in zip(ours["numbers"], theirs["numbers"], strict=True):
        names = [name for name in expected if name.startswith(("train/", "eval/"))]
        assert {name: step[name] for name in names} == pytest.approx(
            {name: expected[name] for name in names}, 1e-4, 1e-5
        )


@pytest.mark.parametrize("case", FP32)
def test_the_export_is_that_of_ddp(launch, case):
    ours, theirs = (launch[0] / f"{case}-{layout}" for layout in ("sharded", "ddp"))
    assert {path.name: path.read_text() for path in ours.glob("*.json")} == {
        path.name: path.read_text() for path in theirs.glob("*.json")
    }
    assert_close(load_file(ours / "model.safetensors"), load_file(theirs / "model.safetensors"), rtol=0, atol=1e-5)


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
