"""Runs several small jobs on real gloo ranks in one launch. Run as a script, this is the worker."""

import dataclasses
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

from harness.config.check import check
from harness.data.examples import FILLER_INDEX
from harness.data.images.multicrop import CropBatch
from harness.distributed.world import World
from harness.engine.loss import Step
from harness.engine.metrics import MetricAccumulator, StepCounts, step_loss
from harness.losses.ibot.config import IbotConfig
from harness.losses.ibot.heads import Heads
from harness.losses.ibot.loss import IbotLoss
from harness.losses.ibot.network import Network
from harness.losses.ibot.sinkhorn import sinkhorn
from harness.losses.ibot.targets import Centering
from tests.support.launch import run_ranks


def on_ranks(ranks, jobs, folder):
    """`jobs` maps a name to a function of this module and its arguments. Returns each job's result on each rank."""
    torch.save({name: (job.__name__, arguments) for name, (job, *arguments) in jobs.items()}, folder / "jobs.pt")
    run_ranks(ranks, "-m", "tests.losses.ibot.ranks", folder)
    results = [torch.load(folder / f"rank{rank}.pt") for rank in range(ranks)]
    return {name: [result[name] for result in results] for name in jobs}


def sinkhorn_of_own_rows(world, parts, temperature, iterations):
    try:
        return sinkhorn(parts[world.rank], temperature, iterations)
    except ValueError as error:
        return str(error)


def sinkhorn_in_group(world, parts, temperature, members):
    group = dist.new_group(members)
    return sinkhorn(parts[world.rank], temperature, group=group) if world.rank in members else None


def centre_after(world, parts, momentum):
    prototypes = parts[0].shape[1]
    centering = Centering(prototypes, momentum)
    centering([parts[world.rank]], torch.eye(prototypes), 0.04, world)
    centering.after_update()
    return centering.centre


class TokenTable(nn.Module):
    """A fake backbone: a crop's pixels hold the number of the row that has its tokens."""

    blocks, prefix = (), 1

    def __init__(self, table):
        super().__init__()
        self.table = nn.Parameter(table)
        self.config = SimpleNamespace(model_type="table")

    def length(self, side):
        return 1 + side**2

    def forward(self, crops, wanted, masks, kept, warps):
        stacks = [self.table[stack[:, 0, 0, 0].long(), : 1 + stack.shape[-1] ** 2] for stack in crops]
        return torch.cat([stack.flatten(0, 1) for stack in stacks])[wanted]

    def forward_flops(self, crops, side):
        return 0


def objective(world, oracle, settings, micro_batches):
    """One step of the real loss on an oracle's tokens. `micro_batches` lists, for each rank, lists of images."""
    masks, local_cls = oracle["in.masks"], oracle["in.student_local_cls"].flatten(0, 1)
    images, side = len(masks) // 2, round(masks.shape[1] ** 0.5)

    def tokens(who):
        return torch.cat([oracle[f"in.{who}_cls"].flatten(0, 1)[:, None], oracle[f"in.{who}_patch"]], dim=1)

    def batch(some):
        shown = torch.tensor(some, dtype=torch.int64)
        rows = torch.arange(2 * images + len(local_cls)).view(-1, images)[:, shown, None, None, None].float()
        return CropBatch(
            index=torch.tensor(some or [FILLER_INDEX]),
            loaded=shown,
            global_crops=rows[:2].expand(-1, -1, 1, side, side),
            local_crops=rows[2:],
            masks=masks.view(2, images, -1)[:, shown],
        )

    config = check(IbotConfig, settings)
    table = torch.cat([tokens("student"), local_cls[:, None].expand(-1, 1 + side**2, -1)])
    loss = IbotLoss(
        config, Network(TokenTable(table), Heads.of(table.shape[2], config.head)), evaluation=None, source=None
    )
    loss.teacher.backbone.table.data = tokens("teacher")
    for name, weight in loss.named_parameters():
        if "_head." in name:
            weight.data = oracle[_oracle_name(name)]

    batches, accumulator = [batch(some) for some in micro_batches[world.rank]], MetricAccumulator()
    with torch.no_grad():
        prepared = loss.prepare(batches, Step(1, 1, 0, 0, True, world))
    accumulator.expect(counts := StepCounts.reduce(batches, prepared, world))
    for each, ready in zip(batches, prepared, strict=True):
        accumulator.add(output := loss(ready.inputs), real=not each.is_filler)
        step_loss(output.terms, counts, real=not each.is_filler).backward()

    gradients = {_oracle_name(name): world.sum(weight.grad) for name, weight in loss.student.named_parameters()}
    table = gradients.pop("backbone.table")
    gradients |= {
        "student_cls": table[: 2 * images, 0].unflatten(0, (2, images)),
        "student_patch": table[: 2 * images, 1:],
        "student_local_cls": table[2 * images :, 0].unflatten(0, (-1, images)),
    }
    means = dataclasses.asdict(accumulator.means(world))
    numbers = {"total": sum(means["terms"].values()), **means["metrics"]}
    return {name: torch.tensor(value) for name, value in numbers.items()} | {
        f"grad.{name}": gradient for name, gradient in gradients.items()
    }


def _oracle_name(name):
    return name.replace(".direction", ".proto.direction").replace(".gain", ".proto.gain")


def _work(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    world = World(dist.get_rank(), dist.get_world_size())
    jobs = torch.load(folder / "jobs.pt")
    results = {name: globals()[job](world, *arguments) for name, (job, arguments) in jobs.items()}
    torch.save(results, folder / f"rank{world.rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
