"""Registers, RoPE, Gram anchoring and distillation in one process, against transformers and plain autograd."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers import AutoModel
from transformers.models.dinov3_vit import modeling_dinov3_vit

from harness.distributed.world import World
from harness.engine.loss import Step
from harness.errors import UserError
from harness.losses.ibot.gram import gram
from harness.losses.ibot.hyperparameters import GramConfig
from harness.losses.ibot.monitors import patch_locality
from harness.models.vision.backbone import Backbone
from harness.models.vision.rope import warps_of
from tests.support.vision import FAMILIES, Operators, random_vit, steps, trainer_of

V3 = [
    "model=vit_mini",
    "model.vit.rope=true",
    "model.vit.registers=2",
    "loss.head.weight_norm=false",
    "loss.head.separate=true",
]
V3 += ["loss.head.patch_prototypes=40", "loss.head.patch_hidden=24", "loss.rope.rescale=1"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another width and patch size than the student."""
    random_vit("dinov2_with_registers").save_pretrained(folder := tmp_path_factory.mktemp("teacher"))
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}')
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_the_backbone_computes_what_transformers_does(family):
    model = random_vit(family).eval()
    large, small, masks = torch.randn(2, 3, 16, 16), torch.randn(3, 3, 8, 8), torch.rand(2, 16) < 0.4
    theirs = torch.cat([model(large, masks)[0].flatten(0, 1), model(small)[0].flatten(0, 1)])
    patches = model(small)[0][:, -4:]
    backbone, wanted = Backbone(model), torch.randperm(len(theirs))[:30]
    assert_close(backbone([large, small], wanted, masks), theirs[wanted], rtol=1e-4, atol=1e-5)
    assert_close(backbone.last_blocks(small, 1)[1], patches, rtol=1e-4, atol=1e-5)


def test_each_crop_has_its_own_coordinates(monkeypatch):
    model, stacks = random_vit("dinov3_vit"), [torch.randn(2, 3, 16, 16), torch.randn(1, 3, 8, 8)]
    uniforms, theirs = np.random.default_rng(0).random((3, 5)), []
    for crop, (down, across, tall, wide, both) in zip([*stacks[0], *stacks[1]], 2 * uniforms - 1, strict=True):
        shift, factors = 0.3 * torch.tensor([down, across]), torch.tensor([1.5**tall, 1.5**wide]) * 2**both

        def warped(coordinates, added=shift, factors=factors, **_):
            return ((coordinates + added) * factors).float()

        monkeypatch.setattr(modeling_dinov3_vit, "augment_patches_center_coordinates", warped)
        theirs.append(model.train()(crop[None])[0][0])
    ours = Backbone(model)(stacks, torch.arange(sum(map(len, theirs))), warps=warps_of(uniforms, 0.3, 1.5, 2))
    assert_close(ours, torch.cat(theirs), rtol=1e-4, atol=1e-5)


def test_only_the_student_in_training_draws_coordinates():
    plain, drawn = (trainer_of("model=vit_mini", "model.vit.rope=true", f"loss.rope.rescale={most}") for most in (1, 2))
    assert plain.evaluate(0).numbers == drawn.evaluate(0).numbers
    plain, drawn = (steps(trainer, 1, 1)[0] for trainer in (plain, drawn))
    assert plain["train/target_entropy"] == drawn["train/target_entropy"]
    assert plain["train/loss"] != drawn["train/loss"]


@pytest.mark.parametrize(
    ("overrides", "family"),
    [
        ("model.vit.registers=3", "dinov2_with_registers"),
        ("model.vit.rope=true", "dinov3_vit"),
        ("model.vit.rope=true model.vit.registers=4 model.vit.swiglu=true", "dinov3_vit"),
    ],
)
def test_an_export_gives_the_same_features_and_trains_on(tmp_path, overrides, family):
    steps(trainer := trainer_of("model=vit_mini", *overrides.split()), 1, 3)
    trainer.loss.export(trainer.loss.state_dict(), tmp_path)
    model, report = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert (model.config.model_type, any(report.values())) == (family, False)
    cls, patches = trainer.loss.teacher.last_blocks(crops := torch.randn(2, 3, 48, 48), 1)
    assert_close(model(crops).last_hidden_state[:, [0, *range(-36, 0)]], torch.cat([cls, patches], dim=1))
    continued = trainer_of(f"model.name='{tmp_path}'")
    assert_close(continued.loss.student.backbone.state_dict(), trainer.loss.teacher.backbone.state_dict())
    assert math.isfinite(steps(continued, 1, 1)[0]["train/loss"])


def plain_gram(student, teacher):
    ours, theirs = functional.normalize(student, dim=2), functional.normalize(teacher, dim=2)
    return (ours @ ours.mT - theirs @ theirs.mT).square().mean()


def test_gram_and_its_gradient_need_only_a_few_matrices_at_once(monkeypatch):
    monkeypatch.setattr("harness.losses.ibot.gram._MAX_ENTRIES", 2 * 25**2)
    student, teacher = torch.randn(7, 25, 6, requires_grad=True), torch.randn(7, 25, 11)
    with Operators() as seen:
        ours = gram(student, teacher) / 7
        (gradient,) = torch.autograd.grad(ours, student)
    assert_close(ours, theirs := plain_gram(student, teacher))
    assert_close(gradient, *torch.autograd.grad(theirs, student))
    results = [result for _, _, result, _ in seen.calls if isinstance(result, torch.Tensor)]
    assert max(len(each) for each in results if each.shape[1:] == (25, 25)) == 2


def as_transformers(backbone):
    model = AutoModel.from_config(backbone.config).eval()
    model.load_state_dict(backbone.state_dict())
    return model


def plain_logits(head, tokens):
    features = head.fc3(functional.gelu(head.fc2(functional.gelu(head.fc1(tokens)))))
    return functional.normalize(features, dim=-1) @ head.direction.T


def plain_sinkhorn(logits):
    matrix = (logits.double() / 0.04).exp()
    for _ in range(3):
        matrix = matrix / matrix.sum(0)
        matrix = matrix / matrix.sum(1, keepdim=True)
    return matrix.float()


def cross_entropy(targets, logits):
    return -(targets * (logits / 0.1).log_softmax(-1)).sum(-1)


def tokens_on_the_grid(model, crops, grid=4):
    """CLS, and the patches resized before they are normalised."""
    tokens, side = model(crops)[0].detach(), crops.shape[-1] // model.config.patch_size
    feature_map = tokens[:, -(side**2) :].mT.unflatten(2, (side, side))
    return tokens[:, 0], functional.interpolate(feature_map, grid, mode="bicubic", antialias=False).flatten(2).mT


def one_step(trainer, number):
    """The batch, the loss's metrics, and the gradients of the student."""
    (share,) = trainer.training.loader.iterate(trainer.training.plan.steps(number, after=number - 1))
    gradients = {}
    trainer.optimizer.config = dataclasses.replace(trainer.optimizer.config, clip=None)
    trainer.update = lambda _: gradients.update({n: w.grad.clone() for n, w in trainer.loss.student.named_parameters()})
    return share.batches[0], trainer.train_step(number, iter([share])).numbers, gradients


def assert_same(numbers, gradients, terms, total, model, student):
    assert {name: numbers[f"train/{name}"] for name in terms} == pytest.approx(
        {n: t.item() for n, t in terms.items()}, rel=1e-4
    )
    assert numbers["train/loss"] == pytest.approx(total.item(), rel=1e-5)
    weights = dict(student.named_parameters()) | {f"backbone.{name}": each for name, each in model.named_parameters()}
    theirs = torch.autograd.grad(total, [weights[name] for name in gradients], materialize_grads=True)
    ours, theirs = (torch.cat([each.flatten() for each in side]) for side in (gradients.values(), theirs))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def plain_dino_and_ibot(student, tokens, local, teacher_heads, teacher_cls, teacher_patches, masks):
    images = len(tokens) // 2
    targets = plain_sinkhorn(plain_logits(teacher_heads[0], teacher_cls).detach()).view(2, images, -1)
    of_global = plain_logits(student.cls_head, tokens[:, 0]).view(2, images, -1)
    of_local = plain_logits(student.cls_head, local).view(-1, 1, images, targets.shape[2])
    patch_targets = plain_sinkhorn(plain_logits(teacher_heads[1], teacher_patches[masks]).detach())
    of_patches = cross_entropy(patch_targets, plain_logits(student.patch_head, tokens[:, -16:][masks]))
    ibot = (of_patches / masks.sum(1, keepdim=True).expand_as(masks)[masks]).sum() / len(masks)
    return cross_entropy(targets.flip(0), of_global).mean(), cross_entropy(targets, of_local).mean(), ibot


def test_every_term_of_dinov3_is_that_of_plain_autograd():
    anchoring = ["loss.gram={weight:2,start:2,ramp:3,snapshot:1}", "collator.frozen_size=64"]
    trainer = trainer_of(*V3, *anchoring, "collator.local_crops=3", "loss.koleo_group_size=3", "optim.lr=1e-2")
    loss = trainer.loss
    steps(trainer, 1, 1)
    anchor = as_transformers(loss.teacher.backbone)
    steps(trainer, 2, 2)
    batch, numbers, gradients = one_step(trainer, 3)
    model, crops, masks = (
        as_transformers(loss.student.backbone),
        batch.global_crops.flatten(0, 1),
        batch.masks.flatten(0, 1),
    )

    tokens, local = model(crops, masks)[0], model(batch.local_crops.flatten(0, 1))[0][:, 0]
    teacher = tokens_on_the_grid(as_transformers(loss.teacher.backbone), crops)
    of_global, of_local, ibot = plain_dino_and_ibot(loss.student, tokens, local, loss.teacher.heads, *teacher, masks)
    places = Step(3, 10, 0, 0, True, World()).rng(int(batch.loaded.min()), "koleo").permutation(6)
    groups, koleo = torch.from_numpy(places % 2)[batch.loaded.argsort().argsort()], 0
    for crop in functional.normalize(tokens[:, 0], dim=1).view(2, 6, -1):
        for unit in (crop[groups == 0], crop[groups == 1]):
            nearest = (unit @ unit.T - 9 * torch.eye(3)).argmax(1)
            koleo -= ((unit - unit[nearest]).norm(dim=1) + 1e-8).log().sum() / 6
    anchored = plain_gram(tokens[:, -16:], tokens_on_the_grid(anchor, batch.plain_crops.flatten(0, 1))[1])

    ramp = (1 - math.cos(math.pi / 3)) / 2
    total = (2 * of_global + 6 * (1 - ramp / 2) * of_local) / 8 + ibot + 0.1 * koleo + 2 * ramp * anchored
    terms = {
        "dino_global": of_global / 4,
        "dino_local": of_local * 3 / 4,
        "ibot": ibot,
        "koleo": koleo,
        "gram": anchored,
    }
    assert_same(numbers, gradients, terms, total, model, loss.student)


def test_the_gram_teacher_is_copied_when_due_and_its_crops_are_made_only_when_read():
    config = GramConfig(weight=1, start=10, snapshot=4, refresh_every=5, refreshes=2)
    assert [step for step in range(40) if config.copies_after(step)] == [4, 15, 20]
    trainer = trainer_of("loss.gram={weight:1,start:2,refresh_every:2,refreshes:1}", "collator.frozen_size=48")
    averaged, anchors, terms = [], [], []
    for number in range(1, 8):
        averaged.append(trainer.loss.teacher.backbone.embeddings.cls_token.clone())
        terms.append(steps(trainer, number, number)[0].get("train/gram"))
        anchors.append(trainer.loss.gram.teacher.backbone.embeddings.cls_token.clone())
    assert_close(anchors[2:], [averaged[after] for after in (2, 2, 4, 4, 4)], rtol=0, atol=0)
    assert not averaged[2].equal(averaged[4])
    assert [term is not None for term in terms] == [False] * 2 + [True] * 5
    shares = trainer.training.loader.iterate(trainer.training.plan.steps(3))
    assert [share.batches[0].plain_crops is not None for share in shares] == [False, False, True]


def test_a_frozen_teacher_reads_the_same_crop_in_its_own_colours():
    colourless = [
        "collator.jitter.probability=0",
        "collator.greyscale=0",
        "collator.blur=[0,0,0]",
        "collator.solarize=[0,0,0]",
    ]
    batches = [
        one_step(trainer_of("loss.gram.weight=1", "collator.frozen_size=32", *more), 1)[0] for more in ([], colourless)
    ]
    assert_close(batches[0].plain_crops, batches[1].global_crops)
    assert not batches[0].plain_crops.allclose(batches[0].global_crops)


def as_the_teacher_reads(crops, side):
    def column(*values):
        return torch.tensor(values)[:, None, None]

    colours = crops.flatten(0, 1) * column(0.229, 0.224, 0.225) + column(0.485, 0.456, 0.406)
    return functional.interpolate((colours - column(0.1, 0.2, 0.3)) / column(0.5, 0.6, 0.7), side, mode="bicubic")


def test_a_teacher_without_heads_is_matched_by_its_features(teacher):
    trainer = trainer_of(f"loss.distill.teacher='{teacher}'", "collator.frozen_size=48", "loss.koleo_weight=0")
    batch, numbers, gradients = one_step(trainer, 1)
    student, masks = trainer.loss.student, batch.masks.flatten(0, 1)
    cls, patches = tokens_on_the_grid(AutoModel.from_pretrained(teacher), as_the_teacher_reads(batch.plain_crops, 24))
    cls, patches = functional.normalize(cls, dim=1), functional.normalize(patches, dim=2)
    cls, patches = cls - cls.mean(0), patches - patches[masks].mean(0)
    model = as_transformers(student.backbone)
    tokens, local = (model(crops.flatten(0, 1))[0] for crops in (batch.global_crops, batch.local_crops))

    def distance(head, ours, theirs):
        return 1 - functional.cosine_similarity(ours @ head.weight.T, theirs, dim=-1)

    pairs = [distance(student.cls_head, tokens[:, 0], cls), distance(student.cls_head, local[:, 0].repeat(2, 1), cls)]
    per_crop = (distance(student.patch_head, tokens[:, 1:], patches) * masks).sum(1) / masks.sum(1).clamp(min=1)
    terms = {"cls_distance": torch.cat(pairs).mean(), "patch_distance": per_crop[masks.any(1)].mean()}
    assert_same(numbers, gradients, terms, terms["cls_distance"] + per_crop.mean(), model, student)
    assert not any(name.startswith("frozen") for name in trainer.loss.state_dict())


def test_a_teacher_with_heads_gives_the_targets_and_the_student_is_not_masked(tmp_path):
    steps(large := trainer_of(*V3, "model.vit.width=96", "loss.head.bottleneck=20"), 1, 2)
    large.loss.export(large.loss.state_dict(), tmp_path / "export")
    trainer = trainer_of(*V3, f"loss.distill={{teacher:'{tmp_path}',match:heads}}", "loss.koleo_weight=0")
    batch, numbers, gradients = one_step(trainer, 1)
    student, crops, masks = trainer.loss.student, batch.global_crops.flatten(0, 1), batch.masks.flatten(0, 1)
    model, teacher = (
        as_transformers(student.backbone),
        tokens_on_the_grid(as_transformers(large.loss.teacher.backbone), crops),
    )
    local = model(batch.local_crops.flatten(0, 1))[0][:, 0]
    of_global, of_local, ibot = plain_dino_and_ibot(
        student, model(crops)[0], local, large.loss.teacher.heads, *teacher, masks
    )
    assert_same(numbers, gradients, {"ibot": ibot}, (of_global + of_local) / 2 + ibot, model, student)
    with pytest.raises(
        UserError, match=r"Set loss\.head\.prototypes=256 loss\.head\.separate=true .*patch_prototypes=40"
    ):
        trainer_of(f"loss.distill={{teacher:'{tmp_path}',match:heads}}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss.distill.teacher='{}' loss.distill.match=heads", "has no heads/model.safetensors.*match=features"),
        ("loss.distill.teacher=/no/such/model", "loss.distill.teacher=/no/such/model is not a folder"),
        ("loss.gram.weight=1 loss.gram.model='{}' loss.gram.refresh_every=5", "cannot replace it"),
        ("loss.gram.weight=1 loss.gram.start=3 loss.gram.snapshot=4", "later than loss.gram.start"),
        ("loss.gram.weight=1 collator.frozen_size=60", "collator.frozen_size=64"),
        ("loss.rope.jitter=2", "needs a model with RoPE"),
        ("model=vit_mini model.vit.rope=true model.vit.heads=32", "multiple of 4"),
        ("loss.head.patch_prototypes=9", "loss.head.separate=true"),
    ],
)
def test_what_cannot_work_is_refused(teacher, overrides, message):
    with pytest.raises(UserError, match=message):
        trainer_of(*overrides.format(teacher).split())


def test_locality_falls_as_patches_grow_alike_or_noisy():
    torch.manual_seed(0)
    regions = torch.eye(64)[torch.arange(4).view(2, 2).repeat_interleave(4, 0).repeat_interleave(4, 1).flatten()][None]
    assert patch_locality(regions).item() == pytest.approx(6 / 7 - 15 / 63)
    assert patch_locality(regions + 2).item() < 0.01
    assert abs(patch_locality(regions + torch.randn(8, 64, 64)).mean().item()) < 0.02
