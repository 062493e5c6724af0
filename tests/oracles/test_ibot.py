"""Against the numbers of the DINOv2 training code."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from harness.config.check import check
from harness.config.compose import Composer
from harness.distributed.world import World
from harness.engine.loss import Step
from harness.engine.optim import learning_rate, weight_decay
from harness.losses.ibot import schedules, terms
from harness.losses.ibot.sinkhorn import sinkhorn
from harness.losses.ibot.targets import Centering, Sinkhorn
from harness.run.config import Config
from tests.losses.ibot.ranks import objective, on_ranks, sinkhorn_of_own_rows
from tests.support.oracles import ORACLES, TOLERANCE

pytestmark = pytest.mark.oracle

SINKHORN, CENTERING, LOSSES, OBJECTIVE, SCHEDULES = (
    load_file(ORACLES / "ibot" / f"{name}.safetensors")
    for name in ("sinkhorn", "centering", "losses", "objective", "schedules")
)
ONE_RANK = [found for key in SINKHORN if (found := re.fullmatch(r"(\w+)\.tau([\d.]+)_it(\d+)", key))]
TWO_RANKS = [found for key in SINKHORN if (found := re.fullmatch(r"(\w+)\.two_ranks_(\d+)_(\d+)", key))]
VARIANTS = [key.removesuffix(".total") for key in OBJECTIVE if key.endswith(".total")]
IMAGES = list(range(OBJECTIVE["in.student_cls"].shape[1]))
HALF = len(IMAGES) // 2
SPLITS = {
    "even": [[IMAGES[:HALF]], [IMAGES[HALF:]]],
    "all-but-one": [[IMAGES[:-1]], [IMAGES[-1:]]],
    "all-and-none": [[IMAGES], [[]]],
    "one-rank-accumulates": [[IMAGES[2::2], IMAGES[:1]], [IMAGES[1::2]]],
}


def loss_settings(variant):
    targets, heads = variant.split("_")
    prototypes, bottleneck = OBJECTIVE["student.cls_head.proto.direction"].shape
    settings = Composer().compose(["loss=ibot", f"loss.targets={targets}", "loss.chunk_size=7"])["loss"]
    settings["teacher"] |= {"temperature": 0.05, "final_temperature": 0.05}
    settings["head"] |= {
        "prototypes": prototypes,
        "bottleneck": bottleneck,
        "hidden": len(OBJECTIVE["student.cls_head.fc1.bias"]),
        "separate": heads == "separate",
    }
    return settings


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    jobs = {}
    for case in TWO_RANKS:
        jobs[case[0]] = sinkhorn_of_own_rows, SINKHORN[f"{case[1]}.logits"].split([int(case[2]), int(case[3])]), 0.04, 3
    for variant in VARIANTS:
        settings = loss_settings(variant)
        jobs |= {f"{variant}/{name}": (objective, OBJECTIVE, settings, split) for name, split in SPLITS.items()}
    return on_ranks(2, jobs, tmp_path_factory.mktemp("ranks"))


def as_scores(logits):
    return terms.FactoredLogits(logits.flatten(0, -2), torch.eye(logits.shape[-1]))


@pytest.mark.parametrize("case", ONE_RANK, ids=lambda case: case[0])
def test_sinkhorn(case):
    logits, temperature, iterations = SINKHORN[f"{case[1]}.logits"], float(case[2]), int(case[3])
    wanted = SINKHORN[case[0]].float()
    assert_close(sinkhorn(logits, temperature, iterations), wanted, **TOLERANCE)
    in_parts = Sinkhorn(iterations, chunk_size=3)(logits.chunk(2), torch.eye(logits.shape[1]), temperature, World())
    assert_close(torch.cat([part[:] for part in in_parts]), wanted, **TOLERANCE)


@pytest.mark.parametrize("case", TWO_RANKS, ids=lambda case: case[0])
def test_sinkhorn_on_uneven_ranks_uses_the_true_count(two_ranks, case):
    ours = torch.cat(two_ranks[case[0]])
    assert_close(ours, SINKHORN[case[0]], **TOLERANCE)
    assert not torch.allclose(ours, SINKHORN[case[0].replace("two_ranks", "rank_biased")], rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("kind", sorted({key.partition(".")[0] for key in CENTERING}))
def test_centering(kind):
    prototypes = len(CENTERING[f"{kind}.0.center_after"])
    centering = Centering(prototypes, momentum=0.9)
    for step in range(sum(key.startswith(kind) and key.endswith(".logits") for key in CENTERING)):
        (targets,) = centering([CENTERING[f"{kind}.{step}.logits"]], torch.eye(prototypes), 0.04, World())
        assert_close(targets[:], CENTERING[f"{kind}.{step}.targets"], **TOLERANCE)
        centering.after_update()
        assert_close(centering.centre, CENTERING[f"{kind}.{step}.center_after"], **TOLERANCE)


def test_dino():
    of_global, of_local = (LOSSES[f"dino.student_{kind}"].clone().requires_grad_() for kind in ("global", "local"))
    dino = terms.dino(as_scores(torch.cat([of_global, of_local])), LOSSES["dino.targets"].flatten(0, 1), 0.1)
    pairs = of_global.shape[1] * (2 + 2 * len(of_local))
    (dino.total / pairs).backward()
    ours = {
        "loss_global": dino.of_global / pairs,
        "loss_local": dino.of_local / pairs,
        "grad_global": of_global.grad,
        "grad_local": of_local.grad,
    }
    assert_close(ours, {name: LOSSES[f"dino.{name}"] for name in ours}, **TOLERANCE)


def test_ibot():
    logits, masks = LOSSES["ibot.student"].clone().requires_grad_(), LOSSES["ibot.masks"]
    weights = terms.patch_weights(masks)
    loss = terms.ibot(as_scores(logits), LOSSES["ibot.targets"], weights, 0.1, chunk_size=16) / len(masks)
    loss.backward()
    ours = {"weights": weights, "loss": loss, "grad": logits.grad}
    assert_close(ours, {name: LOSSES[f"ibot.{name}"] for name in ours}, **TOLERANCE)


def test_koleo():
    tokens = LOSSES["koleo.x"].clone().requires_grad_()
    loss = terms.Koleo.at(tokens[None]).attach_to(tokens) / len(tokens)
    loss.backward()
    ours = {"neighbours": terms.neighbours(torch.nn.functional.normalize(tokens)), "loss": loss, "grad": tokens.grad}
    assert_close(ours, {name: LOSSES[f"koleo.{name}"] for name in ours}, **TOLERANCE)


def assert_whole_step(ours, variant):
    wanted = {key.partition(".")[2]: value for key, value in OBJECTIVE.items() if key.startswith(f"{variant}.")}
    assert_close({name: ours[name] for name in wanted}, wanted, **TOLERANCE)


@pytest.mark.parametrize("micro_batches", [[IMAGES], [[image] for image in IMAGES]], ids=["whole", "one-by-one"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_whole_step(variant, micro_batches):
    assert_whole_step(objective(World(), OBJECTIVE, loss_settings(variant), [micro_batches]), variant)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_whole_step_on_two_ranks(two_ranks, variant, split):
    for ours in two_ranks[f"{variant}/{split}"]:
        assert_whole_step(ours, variant)


def test_the_schedules_of_the_reference_recipe():
    total, warmup, warming = (int(SCHEDULES[name]) for name in ("steps", "lr_warmup", "temp_warmup"))
    lengths = [f"train.steps={total}", f"optim.warmup={warmup}", f"loss.teacher.temperature_warmup={warming}"]
    config = check(Config, Composer().compose(["experiment=dinov2_vits16", "data.path=any", *lengths]))
    optim, steps = config.optim.at_batch_size(1024), [Step(n + 1, total, 0, 0, True, World()) for n in range(total)]
    ours = {
        "lr": [learning_rate(optim, step.number, total) for step in steps],
        "weight_decay": [weight_decay(optim, step.number, total) for step in steps],
        "momentum": [schedules.teacher_momentum(config.loss.teacher, step) for step in steps],
        "teacher_temp": [schedules.teacher_temperature(config.loss.teacher, step) for step in steps],
    }
    for name, values in ours.items():
        assert values == pytest.approx(SCHEDULES[name].tolist(), rel=1e-9, abs=1e-12), name
    assert config.optim.at_batch_size(256).lr == pytest.approx(optim.lr / 2)
