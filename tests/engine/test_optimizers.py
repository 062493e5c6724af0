"""Muon and optimisers named in `_target_`. Run as a script, this is the worker of the sharded test."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from harness.distributed.rendezvous import join_world
from harness.distributed.tensors import full_tensor, local_part, local_rows
from harness.distributed.world import World
from harness.engine.checkpoint_state import CheckpointReader, tensors_of, write
from harness.engine.hidden_matrices import find_hidden_matrices
from harness.engine.loss import Loss, Step
from harness.engine.optim import Optimizer, state_bytes
from harness.errors import UserError
from harness.run.build import parallelize, prepare_data
from harness.run.spec import load_config
from tests.support.families import family_model
from tests.support.launch import run_ranks

CPU = torch.device("cpu")
OWN = "optim._target_=tests.support.own.optimizers.Normalized"
SGD = "optim._target_=torch.optim.SGD +optim.momentum=0.9"
TORCHS = [
    *(SGD, "optim._target_=torch.optim.Adafactor optim.eps=[null,0.01]", "optim._target_=torch.optim.Adadelta"),
    *(f"optim._target_=torch.optim.{name}" for name in ("Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad")),
]


class Mixture(Loss):
    """On four ranks its rows are cut unevenly, and some shards are empty."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.gate, self.experts = nn.Embedding(11, 6), nn.Linear(6, 3), nn.Module()
        self.experts.up = nn.Parameter(torch.randn(3, 9, 6))
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in [(6, 9), (9, 2), (2, 7), (7, 7), (7, 6)])


def optimizer_of(loss, overrides):
    return Optimizer(loss, load_config(["optim.lr=0.1", "optim.warmup=0", *overrides.split()]).optim, CPU)


def set_gradients(loss, number):
    generator = torch.Generator().manual_seed(number)
    for weight in loss.parameters():
        whole, weight.grad = torch.randn(weight.shape, generator=generator), torch.zeros_like(weight)
        local_part(weight.grad).copy_(whole[local_rows(weight)] if hasattr(weight, "device_mesh") else whole)


def train(loss, optimizer, numbers):
    for number in numbers:
        set_gradients(loss, number)
        optimizer.step(Step(number, 4, 0, 0, True, World()))
        optimizer.zero_grad()
    return {name: full_tensor(weight.detach()) for name, weight in loss.named_parameters()}


def hidden_names(module):
    hidden = set(module.hidden_matrices() if isinstance(module, Loss) else find_hidden_matrices(module))
    names = [name.removesuffix(".weight").split(".") for name, each in module.named_parameters() if each in hidden]
    return {parts[-1] for parts in names}


ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.mark.parametrize(
    ("family", "changes", "names"),
    [
        ("llama", {"tie_word_embeddings": True}, ATTENTION | {"gate_proj", "up_proj", "down_proj"}),
        ("gpt2", {"tie_word_embeddings": False, "n_positions": 32}, {"c_attn", "c_proj", "c_fc"}),
        ("mixtral", {"num_local_experts": 4}, ATTENTION | {"gate_up_proj", "down_proj"}),
        ("gpt_oss", {"num_local_experts": 4}, ATTENTION | {"gate_up_proj", "down_proj"}),
    ],
)
def test_hidden_matrices_of_language_models(family, changes, names):
    assert hidden_names(family_model(family, **changes)) == names


@pytest.mark.parametrize(
    ("loss", "names"),
    [
        ("dspark", ATTENTION | {"fc", "gate_proj", "up_proj", "down_proj"}),
        ("domino", ATTENTION | {"fc", "gate_proj", "up_proj", "down_proj", "weight_ih_l0", "weight_hh_l0"}),
        ("ibot", ATTENTION | {"fc1", "fc2"}),
    ],
)
def test_hidden_matrices_of_losses(loss, names):
    config = load_config([f"loss={loss}", "model=tiny"])
    assert hidden_names(config.loss.build(prepare_data(config, World()))) == names


def test_an_adapter_is_hidden_where_its_base_is():
    def adapted():
        pair = {name: nn.ModuleDict({"default": nn.Linear(4, 4, bias=False)}) for name in ("lora_A", "lora_B")}
        return nn.ModuleDict({"base_layer": nn.Linear(4, 4).requires_grad_(False), **pair})

    model = nn.ModuleDict({"gate": adapted(), "lm_head": adapted()})
    assert find_hidden_matrices(model) == [model.gate[name].default.weight for name in ("lora_A", "lora_B")]


def test_muon_is_torchs_on_each_hidden_matrix_and_adamw_on_the_rest():
    ours, theirs = Mixture(), Mixture()
    found = train(ours, optimizer_of(ours, "optim=muon optim.schedule=constant optim.momentum=0.8"), [1, 2])
    experts, matrices = list(theirs.experts.up.detach()), [layer.weight for layer in theirs.layers]
    muon = torch.optim.Muon([*experts, *matrices], lr=0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    vectors = {"params": [each for each in theirs.parameters() if each.ndim == 1], "weight_decay": 0}
    adamw = torch.optim.AdamW([{"params": [theirs.table.weight, theirs.gate.weight]}, vectors], 0.1, weight_decay=0.1)
    for number in (1, 2):
        set_gradients(theirs, number)
        for expert, gradient in zip(experts, theirs.experts.up.grad, strict=True):
            expert.grad = gradient
        muon.step()
        adamw.step()
    assert_close(found, dict(theirs.named_parameters()), rtol=0, atol=3e-4)  # a sum may round to another bfloat16


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_muon_multiplies_in_float32_on_a_cpu_without_bfloat16(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": has_bf16})
    dtypes = set()

    class RecordProducts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                dtypes.add(args[-1].dtype)
            return func(*args, **kwargs or {})

    loss = Mixture()
    optimizer = optimizer_of(loss, "optim=muon")
    with RecordProducts():
        train(loss, optimizer, [1])
    assert dtypes == {dtype}


def test_a_named_optimiser_gets_its_keys_and_the_schedule():
    ours, theirs = Mixture(), Mixture()
    found = train(ours, optimizer_of(ours, f"{SGD} optim.schedule=linear"), [1, 2, 3])
    sgd = torch.optim.SGD(theirs.parameters(), momentum=0.9)
    for number, rate in enumerate([0.1, 0.075, 0.05], start=1):
        set_gradients(theirs, number)
        sgd.param_groups[0]["lr"] = rate
        sgd.step()
    assert_close(found, dict(theirs.named_parameters()))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (f"{SGD} optim.betas=[0.9,0.95]", "takes no `betas`"),
        (f"{OWN} optim.weight_decay=0.1", "takes no `weight_decay`"),
        (f"{SGD} +optim.nesterow=true", "Did you mean optim.nesterov"),
        ("+optim.momentum=0.9", "optim.momentum is not a config key"),
        ("optim._target_=torch.optim.Muon", "Use optim=muon"),
        ("optim._target_=torch.optim.LBFGS", "closure"),
        (f"{OWN} +optim.fault=attribute", "cannot be resumed exactly"),
        (f"{OWN} +optim.fault=own_rate", "would ignore optim.schedule"),
        (f"{OWN} +optim.fault=global_norm", "Use parallel=ddp"),
        (f"{OWN} +optim.fault=object", "a checkpoint cannot hold"),
        ("model=tiny optim.schedule=wsd optim.warmup=50 optim.decay=51", "together are longer than the run"),
    ],
)
def test_refusals(overrides, words):
    with pytest.raises(UserError, match=words):
        state_bytes(load_config(overrides.split()).optim, CPU, sharded=True)


def test_state_is_measured():
    choices = ["", "optim=muon", SGD, "optim._target_=torch.optim.Adafactor", f"{OWN} +optim.fault=global_norm"]
    measured = [state_bytes(load_config(each.split()).optim, CPU, sharded=False) for each in choices]
    assert measured == [(8, 8), (4, 8), (4, 4), (0, 0), (4, 4)]


@pytest.mark.parametrize("cases", [["optim=muon", OWN], pytest.param(TORCHS, marks=pytest.mark.slow)])
def test_sharded_updates_and_checkpoints_on_any_layout_are_those_of_one_process(tmp_path, cases):
    run_ranks(4, "-m", "tests.engine.test_optimizers", tmp_path, *cases)


def _work(folder, cases):
    """Step 1 on one process, 2 under FSDP, 3 under HSDP and 4 on one process, with a checkpoint between each two."""
    with join_world("cpu", 120) as world:
        group = world.side_group()
        for case, overrides in enumerate(cases):
            config, whole = load_config(["optim.lr=0.1", "optim.warmup=0", *overrides.split()]).optim, Mixture()
            uninterrupted = Optimizer(whole, config, CPU)
            for number, shards in enumerate([1, 4, 2, 1], start=1):
                loss = parallelize(Mixture(), world, shards).module if shards > 1 else Mixture()
                optimizer = Optimizer(loss, config, CPU)
                if number > 1:
                    CheckpointReader(folder / f"{case}-{number - 1}").restore(loss, optimizer)
                found, wanted = train(loss, optimizer, [number]), train(whole, uninterrupted, [number])
                exact = {"rtol": 0, "atol": 0} if overrides == OWN else {"rtol": 1e-6, "atol": 1e-7}
                assert_close(found, wanted, **exact, msg=f"{overrides}, step {number}")
                write(tensors_of(loss, optimizer), folder / f"{case}-{number}", group)


if __name__ == "__main__":
    _work(Path(sys.argv[1]), sys.argv[2:])
