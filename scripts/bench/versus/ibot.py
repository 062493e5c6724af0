"""A whole training step of loss=ibot against the same formulas in plain autograd.

Both sides start from the same weights and crops, and run teacher, student, backward, AdamW and the teacher's average.
The plain side uses transformers' own forward pass. Memory is what a step needs beyond weights and optimiser state.
"""

import copy
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Dinov2Model

from harness.data.images.multicrop import CropBatch
from harness.data.loader import RankBatches
from harness.distributed.tensors import move
from harness.engine.trainer import Trainer
from harness.losses.ibot.loss import IbotLoss
from versus.contest import NO_FAST_PATHS, Contest, Side
from versus.engine import trainer_for
from versus.stopwatch import Stopwatch

SETTINGS = ["loss=ibot", "loss.head.prototypes=16384", "model.vit.image_size=64", "loader.prefetch=0"]


def contest() -> Contest:
    sides = [
        Side("ours", partial(_ours, SETTINGS)),
        Side("ours, without fast paths", partial(_ours, [*SETTINGS, NO_FAST_PATHS])),
        Side("plain autograd", _plain, speed_target=1.8, memory_target=0.45),
    ]
    return Contest("An iBOT step: 32 images, 16,384 prototypes", sides, rounds=10, tolerance=1e-3, weighs=True)


def _ours(job: list[str], watch: Stopwatch, _: Path) -> None:
    trainer, shares = _trainer_and_shares(job, watch)
    while watch.start():
        numbers = trainer.train_step(trainer.done + 1, iter([shares[trainer.done]])).numbers
        watch.stop(loss=numbers["train/loss"], gradient_norm=numbers["train/grad_norm"])


def _plain(watch: Stopwatch, _: Path) -> None:
    trainer, shares = _trainer_and_shares([*SETTINGS, NO_FAST_PATHS], watch)
    plain, done = Settings(trainer.loss, watch.device), 0
    while watch.start():
        loss, norm = plain.step(*move(shares[done].batches, watch.device))
        watch.stop(**({} if done else {"loss": loss, "gradient_norm": norm}))  # it has none of our schedules
        done += 1


def _trainer_and_shares(job: list[str], watch: Stopwatch) -> tuple[Trainer, list[RankBatches]]:
    trainer = trainer_for(job, watch.device)
    return trainer, list(trainer.training.loader.iterate(trainer.training.plan.steps(watch.laps)))


class PlainNetwork(nn.Module):
    def __init__(self, ours: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = Dinov2Model(ours.backbone.config), copy.deepcopy(ours.cls_head)
        self.backbone.load_state_dict(ours.backbone.state_dict())

    def logits(self, *tokens: Tensor) -> tuple[Tensor, ...]:
        features, prototypes = self.head(torch.cat(tokens))
        return (features @ prototypes.T).split([len(part) for part in tokens])


class Settings:
    def __init__(self, ours: IbotLoss, device: torch.device) -> None:
        self.config = ours.config
        self.student, self.teacher = (PlainNetwork(network).to(device) for network in (ours.student, ours.teacher))
        self.optimizer = torch.optim.AdamW(self.student.parameters(), lr=1e-4, fused=device.type != "npu" or None)

    def step(self, batch: CropBatch) -> tuple[float, float]:
        loss = self.loss(batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.student.parameters(), 3.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(self.teacher.parameters()), list(self.student.parameters()), 0.01)
        return loss.item(), norm.item()

    def loss(self, batch: CropBatch) -> Tensor:
        config, images = self.config, len(batch.loaded)
        crops, masks = batch.global_crops.flatten(0, 1), batch.masks.flatten(0, 1)
        with torch.no_grad():
            seen = self.teacher.backbone(crops).last_hidden_state
            cls_targets, patch_targets = map(self.sinkhorn, self.teacher.logits(seen[:, 0], seen[:, 1:][masks]))
        tokens = self.student.backbone(crops, bool_masked_pos=masks).last_hidden_state
        local = self.student.backbone(batch.local_crops.flatten(0, 1)).pooler_output
        cls, patches = self.student.logits(torch.cat([tokens[:, 0], local]), tokens[:, 1:][masks])
        log_cls, log_patches = ((logits / config.student_temperature).log_softmax(1) for logits in (cls, patches))

        pairs = [
            -(target * log_p).sum(1).mean()
            for teacher_crop, target in enumerate(cls_targets.split(images))
            for student_crop, log_p in enumerate(log_cls.split(images))
            if student_crop != teacher_crop
        ]
        weights = (1 / masks.sum(1, keepdim=True)).expand_as(masks)[masks]
        ibot = -((patch_targets * log_patches).sum(1) * weights).sum() / len(masks)
        koleo = sum(map(self.koleo, tokens[:, 0].split(images)))
        return config.dino_weight * sum(pairs) / len(pairs) + config.ibot_weight * ibot + config.koleo_weight * koleo

    def sinkhorn(self, logits: Tensor) -> Tensor:
        q = (logits / self.config.teacher.temperature).exp()
        for _ in range(self.config.sinkhorn_iterations):
            q /= q.sum(0, keepdim=True)
            q /= q.sum(1, keepdim=True)
        return q

    def koleo(self, tokens: Tensor) -> Tensor:
        unit = functional.normalize(tokens, eps=1e-8)
        nearest = (unit @ unit.T).detach().fill_diagonal_(-2).argmax(1)
        return -(functional.pairwise_distance(unit, unit[nearest], eps=1e-8) + 1e-8).log().mean()
