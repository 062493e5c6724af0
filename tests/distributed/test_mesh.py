"""A second mesh axis needs no change to a loss or to the loader. Run as a script, this is the worker."""

import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from harness.distributed.rendezvous import join_world
from harness.distributed.tensors import full_tensor
from harness.distributed.world import DP, World
from tests.support.launch import run_ranks
from tests.support.scenarios import settings_of, train

SMALL = ["train.steps=2", "optim.lr=0", "loader.batch_size=3", "data.eval_max_examples=3"]
TEXT = ["data.max_length=64", "data.overlong=truncate"]
SCENARIOS = {
    "sft": ["loss=sft", *TEXT],
    "dpo-fsdp": ["loss=dpo", "parallel=fsdp"],
    "dspark": ["loss=dspark", "loss.decode_prompts=0", *TEXT],
    "ibot": ["loss=ibot", "loss.targets=sinkhorn", "loss.probe.steps=0", "data.bank_max_examples=8"],
}
WHOLE = [torch.arange(3.0 * rows).view(rows, 3) for rows in (1, 4, 5)] + [torch.arange(7.0)]


def results(name, world):
    history = train(settings_of(*SCENARIOS[name], *SMALL), world)
    return {"numbers": history.numbers[1], "gradient": history.gradients[0]}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    run_ranks(4, __file__, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(4)]


def test_data_collectives_span_only_the_data_axis(ranks):
    assert [rank["dp"] for rank in ranks] == [(0, 2), (0, 2), (1, 2), (1, 2)]
    assert [rank["gather"] for rank in ranks] == [[0, 2], [1, 3], [0, 2], [1, 3]]
    assert [rank["gather_all"] for rank in ranks] == [[0, 1, 2, 3]] * 4


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_two_by_two_mesh_trains_as_one_process_does(ranks, name):
    alone = results(name, World())
    for rank in ranks:
        assert rank[name]["numbers"]["data/examples"] == 3
        assert rank[name]["numbers"]["train/loss"] == pytest.approx(alone["numbers"]["train/loss"], rel=1e-5)
        assert_close(rank[name]["gradient"], alone["gradient"], rtol=0, atol=1e-5 * alone["gradient"].norm())


def test_uneven_and_empty_shards_are_gathered_whole(ranks):
    for rank in ranks:
        assert_close(rank["gathered"], WHOLE * 2, rtol=0, atol=0)


def test_gathering_avoids_the_coalesced_collective_of_gloo(ranks):
    """In torch 2.13 its worker threads record its name without a lock, and now and then both free one string."""
    assert [rank["collectives"] for rank in ranks] == [{"c10d.allgather_"}] * 4


def gathered(mesh):
    layouts = [(mesh[DP], [Shard(0)]), (mesh, [Replicate(), Shard(0)])]
    sharded = [distribute_tensor(each, *layout) for layout in layouts for each in WHOLE]
    with CommDebugMode() as mode:
        whole = [full_tensor(each) for each in sharded]
    return {"gathered": whole, "collectives": set(map(str, mode.get_comm_counts()))}


if __name__ == "__main__":
    with join_world("cpu", 120) as flat:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=(DP, "other"))
        world = World.on_mesh(mesh, flat.device, flat.store, flat.timeout)
        found = {name: results(name, world) for name in SCENARIOS} | gathered(mesh)
        found |= {"dp": (world.dp_rank, world.dp_size), "gather": world.gather(world.rank)}
        torch.save(found | {"gather_all": world.gather_all(world.rank)}, Path(sys.argv[1]) / f"{world.rank}.pt")
