"""DINOv2's objective. Targets and KoLeo's neighbours come from the whole step, however it is cut up."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from harness.data.images.multicrop import CropBatch
from harness.engine.device import move
from harness.engine.findings import Findings
from harness.engine.loss import Loss, Output, ParameterGroup, Prepared, Ratio, Step
from harness.engine.weights import local_part, whole
from harness.losses.ibot import schedules, terms
from harness.losses.ibot.census import Census
from harness.losses.ibot.config import IbotConfig
from harness.losses.ibot.evaluation import Evaluation
from harness.losses.ibot.network import Network, Views
from harness.losses.ibot.targets import Targets, balancer
from harness.models.vision import save_vit
from harness.trace import scope


@dataclass(frozen=True)
class Lesson:
    """One micro-batch, as the student meets it."""

    views: Views
    cls_targets: Targets
    patch_targets: Targets
    patch_weights: Tensor
    denominators: dict[str, float]
    census: Census
    places: Tensor  # of its images in the census
    koleo: terms.Koleo | None  # known beforehand only when accumulating


class IbotLoss(Loss[CropBatch, Lesson]):
    def __init__(self, config: IbotConfig, student: Network, evaluation: Evaluation) -> None:
        super().__init__()
        self.config, self._evaluation = config, evaluation
        self.student, self.teacher = student, copy.deepcopy(student).requires_grad_(False)
        self.cls_balancer, self.patch_balancer = balancer(config), balancer(config)
        self._hollow = [_without_weights(self.teacher)]  # in a list, to stay out of the module tree
        self._patch = student.backbone.config.patch_size
        for block in student.backbone.blocks:
            block.checkpointed = config.activation_checkpointing

    def prepare(self, batches: Sequence[CropBatch], step: Step) -> list[Prepared[Lesson]]:
        self.cls_balancer.before_step()
        self.patch_balancer.before_step()
        census = Census.take(batches, step.world)
        seen = [Views.of(batch, self._patch, masked=False, local=False, patches=True) for batch in batches]
        kept = [self._kept_branches(batch, step) for batch in batches]
        with scope("teacher"):
            cls_targets, patch_targets = self._targets(seen, census, step)
        koleo = self._koleo_ahead(batches, kept, census) if census.accumulates and self._has_koleo(census) else None

        prepared = []
        for number, batch in enumerate(batches):
            images, places = len(batch.shown), census.places(batch)
            views = Views.of(batch, self._patch, masked=True, local=True, patches=True, kept=kept[number])
            denominators: dict[str, float] = {
                "dino": images * (2 + 2 * len(batch.local_crops)),
                "ibot": 2 * images,
                "koleo": images * self._has_koleo(census),
            }
            weights = terms.patch_weights(batch.masks.flatten(0, 1))
            own_koleo = koleo.of(places) if koleo else None
            targets = cls_targets[number], patch_targets[number]
            lesson = Lesson(views, *targets, weights, denominators, census, places, own_koleo)
            flops = 3 * self._hollow[0].forward_flops(views) + self._hollow[0].forward_flops(seen[number])
            prepared.append(Prepared(lesson, denominators, flops=flops if images else 0.0))
        return prepared

    def forward(self, inputs: Lesson) -> Output:
        config, denominators, images = self.config, inputs.denominators, len(inputs.places)
        temperature, chunk_size = config.student_temperature, config.chunk_size
        answer, cls_targets = self.student(inputs.views), inputs.cls_targets[:]
        dino = terms.dino(answer.cls, cls_targets, temperature, chunk_size)
        ibot = terms.ibot(answer.patches, inputs.patch_targets, inputs.patch_weights, temperature, chunk_size)
        koleo = self._koleo(answer.cls_tokens[: 2 * images].unflatten(0, (2, images)), inputs)
        return Output(
            terms={
                "dino": config.dino_weight * dino.total,
                "ibot": config.ibot_weight * ibot,
                "koleo": config.koleo_weight * koleo,
            },
            metrics={
                "dino_global": Ratio(dino.of_global, denominators["dino"]),
                "dino_local": Ratio(dino.of_local, denominators["dino"]),
                "ibot": Ratio(ibot, denominators["ibot"]),
                "koleo": Ratio(koleo, denominators["koleo"]),
                "target_entropy": Ratio(torch.special.entr(cls_targets).sum(), 2 * images),
            },
        )

    def _targets(self, seen: list[Views], census: Census, step: Step) -> tuple[Sequence[Targets], Sequence[Targets]]:
        """Of the teacher's pass only the bottleneck features are kept."""
        cls, patches = [], []
        for views in seen:
            answer = self.teacher(move(views, step.world.device))
            cls.append(answer.cls.features)
            patches.append(answer.patches.features)
        temperature, world = schedules.teacher_temperature(self.config.teacher, step), step.world
        cls_targets, patch_targets = (
            [Targets.none(scores.prototypes)] * len(seen) for scores in (answer.cls, answer.patches)
        )
        if len(census.images):
            cls_targets = self.cls_balancer(cls, answer.cls.prototypes, temperature, world)
        if census.has_masks:
            patch_targets = self.patch_balancer(patches, answer.patches.prototypes, temperature, world)
        return cls_targets, patch_targets

    def _has_koleo(self, census: Census) -> bool:
        return self.config.koleo_weight > 0 and len(census.images) > 1

    def _koleo_ahead(self, batches: Sequence[CropBatch], kept: list[Tensor | None], census: Census) -> terms.Koleo:
        """An image's neighbour may come in a later micro-batch, so the student first reads all global crops."""
        tokens = []
        for batch, branches in zip(batches, kept, strict=True):
            views = Views.of(batch, self._patch, masked=True, local=False, patches=False, kept=branches)
            tokens.append(self.student(move(views, census.world.device)).cls_tokens.unflatten(0, (2, len(batch.shown))))
        places = torch.cat([census.places(batch) for batch in batches])
        return terms.Koleo.at(census.pool(torch.cat(tokens, dim=1), places))

    def _koleo(self, tokens: Tensor, lesson: Lesson) -> Tensor:
        if not self._has_koleo(lesson.census):
            return tokens.new_zeros((), dtype=torch.float32)
        # Unless some rank accumulates, all run this forward pass exactly once, and so may meet in it.
        koleo = lesson.koleo or terms.Koleo.at(lesson.census.pool(tokens, lesson.places)).of(lesson.places)
        return koleo.tied_to(tokens.float())

    def _kept_branches(self, batch: CropBatch, step: Step) -> Tensor | None:
        """Stochastic depth, drawn for each image: [blocks, 2, crops], each 0 or 1 over the chance of being kept."""
        rate = self.config.stochastic_depth
        if not (rate and step.training and len(batch.shown)):
            return None
        shape = (len(self.student.backbone.blocks), 2, 2 + len(batch.local_crops))
        draws = np.stack([step.rng(index, "depth").random(shape) for index in batch.shown.tolist()], axis=-1)
        return torch.from_numpy(draws >= rate).flatten(2) / (1 - rate)

    def after_update(self, step: Step) -> None:
        networks = self.teacher, self.student  # FSDP shards both alike
        teacher, student = ([local_part(weight) for weight in network.parameters()] for network in networks)
        torch._foreach_lerp_(teacher, student, 1 - schedules.teacher_momentum(self.config.teacher, step))
        self.cls_balancer.after_update()
        self.patch_balancer.after_update()

    def evaluate(self, step: Step) -> Findings:
        """On a whole copy of the teacher, so that ranks may read different numbers of images even under FSDP."""
        teacher = copy.deepcopy(self._hollow[0])
        teacher.load_state_dict({name: whole(part) for name, part in self.teacher.state_dict().items()}, assign=True)
        return self._evaluation.run(teacher, self.cls_balancer, self.patch_balancer, step)

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        prefix, collator = "teacher.backbone.", self._evaluation.collator
        own = {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
        save_vit(self.teacher.backbone.config, own, collator.geometry, collator.config.interpolation, folder)

    def shard_units(self) -> list[nn.Module]:
        return [unit for network in (self.student, self.teacher) for unit in (*network.backbone.blocks, network)]

    def compile_parts(self) -> None:
        for block in (*self.student.backbone.blocks, *self.teacher.backbone.blocks):
            block.run = torch.compile(block.run)

    def parameter_groups(self) -> list[ParameterGroup]:
        return schedules.parameter_groups(self.student, self.config)

    def clipping_groups(self) -> list[list[nn.Parameter]]:
        return [list(part.parameters()) for part in (self.student.backbone, *self.student.heads)]


def _without_weights(network: Network) -> Network:
    hollow = {id(weight): nn.Parameter(weight.to("meta"), requires_grad=False) for weight in network.parameters()}
    return copy.deepcopy(network, hollow)
