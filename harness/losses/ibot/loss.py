"""DINOv2's objective. Targets and KoLeo's neighbours are computed over the global batch, on any layout."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from harness.data.images.multicrop import CropBatch
from harness.distributed.tensors import LazyWeights, local_part, move
from harness.engine.loss import Loss, Output, ParameterGroup, Prepared, Ratio, Step
from harness.engine.observer import Findings
from harness.losses.ibot import schedules, terms
from harness.losses.ibot.evaluation import Evaluation
from harness.losses.ibot.hyperparameters import IbotHyperparameters
from harness.losses.ibot.network import DropPath, Network, Views
from harness.losses.ibot.targets import GlobalBatchInfo, TeacherTargets, make_normalizer
from harness.models.source import ModelSource
from harness.models.vision import save_vit
from harness.trace import scope


@dataclass(frozen=True)
class IbotInputs:
    """The student's inputs and targets for one micro-batch."""

    views: Views
    cls_targets: TeacherTargets
    patch_targets: TeacherTargets
    patch_weights: Tensor
    denominators: dict[str, float]
    global_batch: GlobalBatchInfo
    positions: Tensor  # of its images in `global_batch.images`
    koleo: terms.Koleo | None  # precomputed, only under gradient accumulation


class IbotLoss(Loss[CropBatch, IbotInputs]):
    def __init__(
        self,
        config: IbotHyperparameters,
        student: Network,
        evaluation: Evaluation,
        source: ModelSource,
        own_rows: Mapping[str, Tensor] | None = None,  # of a student on the meta device
    ) -> None:
        super().__init__()
        self.config, self._evaluation, self._source = config, evaluation, source
        # Cloned here, since `deepcopy` would give a fake tensor a FakeTensorMode of its own.
        frozen = {
            id(weight): nn.Parameter(weight.detach().clone(), requires_grad=False) for weight in student.parameters()
        }
        self.student, self.teacher = student, copy.deepcopy(student, frozen)
        self.cls_balancer, self.patch_balancer = make_normalizer(config), make_normalizer(config)
        self._own_rows = {
            f"{network}.{name}": rows for network in ("student", "teacher") for name, rows in (own_rows or {}).items()
        }
        self._patch = student.backbone.config.patch_size
        for block in student.backbone.blocks:
            block.checkpointed = config.activation_checkpointing

    def initial_rows(self, name: str, rows: slice) -> Tensor:
        return self._own_rows.pop(name)

    def prepare(self, batches: Sequence[CropBatch], step: Step) -> list[Prepared[IbotInputs]]:
        self.cls_balancer.before_step()
        self.patch_balancer.before_step()
        global_batch = GlobalBatchInfo.gather(batches, step.world)
        device = step.world.device  # up to three passes read the global crops, so they are copied here, once
        batches = [replace(batch, global_crops=move(batch.global_crops, device)) for batch in batches]
        teacher_views = [Views.of(batch, self._patch, masked=False, local=False, patches=True) for batch in batches]
        drops = [self._drop_path(batch, step) for batch in batches]
        with scope("teacher"):
            cls_targets, patch_targets = self._targets(teacher_views, global_batch, step)
        koleo = None
        if global_batch.accumulates and self._has_koleo(global_batch):
            koleo = self._precompute_koleo(batches, drops, global_batch)

        prepared = []
        for number, batch in enumerate(batches):
            images, positions = len(batch.loaded), global_batch.positions(batch)
            views = Views.of(batch, self._patch, masked=True, local=True, patches=True, drop=drops[number])
            denominators: dict[str, float] = {
                "dino": images * (2 + 2 * len(batch.local_crops)),
                "ibot": 2 * images,
                "koleo": images * self._has_koleo(global_batch),
            }
            weights = terms.patch_weights(batch.masks.flatten(0, 1))
            own_koleo = koleo.of(positions) if koleo else None
            targets = cls_targets[number], patch_targets[number]
            inputs = IbotInputs(views, *targets, weights, denominators, global_batch, positions, own_koleo)
            flops = 3 * self.student.forward_flops(views) + self.teacher.forward_flops(teacher_views[number])
            prepared.append(Prepared(inputs, denominators, flops=flops if images else 0.0))
        return prepared

    def forward(self, inputs: IbotInputs) -> Output:
        config, denominators, images = self.config, inputs.denominators, len(inputs.positions)
        temperature, chunk_size = config.student_temperature, config.chunk_size
        output, cls_targets = self.student(inputs.views), inputs.cls_targets[:]
        dino = terms.dino(output.cls, cls_targets, temperature, chunk_size)
        ibot = terms.ibot(output.patches, inputs.patch_targets, inputs.patch_weights, temperature, chunk_size)
        koleo = self._koleo(output.cls_tokens[: 2 * images].unflatten(0, (2, images)), inputs)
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
                "target_entropy": Ratio(terms.entropy(cls_targets), 2 * images),
            },
        )

    def _targets(
        self, teacher_views: list[Views], global_batch: GlobalBatchInfo, step: Step
    ) -> tuple[Sequence[TeacherTargets], Sequence[TeacherTargets]]:
        """Runs the teacher, and keeps only its bottleneck features."""
        cls, patches = [], []
        for views in teacher_views:
            output = self.teacher(move(views, step.world.device))
            cls.append(output.cls.features)
            patches.append(output.patches.features)
        temperature, world = schedules.teacher_temperature(self.config.teacher, step), step.world
        cls_targets, patch_targets = (
            [TeacherTargets.none(scores.prototypes)] * len(teacher_views) for scores in (output.cls, output.patches)
        )
        if len(global_batch.images):
            cls_targets = self.cls_balancer(cls, output.cls.prototypes, temperature, world)
        if global_batch.has_masks:
            patch_targets = self.patch_balancer(patches, output.patches.prototypes, temperature, world)
        return cls_targets, patch_targets

    def _has_koleo(self, global_batch: GlobalBatchInfo) -> bool:
        return self.config.koleo_weight > 0 and len(global_batch.images) > 1

    def _precompute_koleo(
        self, batches: Sequence[CropBatch], drops: list[DropPath | None], global_batch: GlobalBatchInfo
    ) -> terms.Koleo:
        """An image's neighbour may be in a later micro-batch, so the student first runs on all global crops."""
        tokens = []
        for batch, drop in zip(batches, drops, strict=True):
            views = Views.of(batch, self._patch, masked=True, local=False, patches=False, drop=drop)
            output = self.student(move(views, global_batch.world.device))
            tokens.append(output.cls_tokens.unflatten(0, (2, len(batch.loaded))))
        positions = torch.cat([global_batch.positions(batch) for batch in batches])
        return terms.Koleo.at(global_batch.all_gather(torch.cat(tokens, dim=1), positions))

    def _koleo(self, tokens: Tensor, inputs: IbotInputs) -> Tensor:
        if not self._has_koleo(inputs.global_batch):
            return tokens.new_zeros((), dtype=torch.float32)
        # Without accumulation every rank runs this forward pass exactly once, so it may contain a collective.
        own = inputs.positions
        koleo = inputs.koleo or terms.Koleo.at(inputs.global_batch.all_gather(tokens, own)).of(own)
        return koleo.attach_to(tokens.float())

    def _drop_path(self, batch: CropBatch, step: Step) -> DropPath | None:
        """Drawn per image, so that it is the same on any layout."""
        rate = self.config.stochastic_depth
        if not (rate and step.training and len(batch.loaded)):
            return None
        shape = (len(self.student.backbone.blocks), 2, 2 + len(batch.local_crops))
        draws = np.stack([step.rng(index, "depth").random(shape) for index in batch.loaded.tolist()], axis=-1)
        return DropPath((draws >= rate).reshape(*shape[:2], -1), 1 / (1 - rate))

    def after_update(self, step: Step) -> None:
        networks = self.teacher, self.student  # FSDP shards both alike
        teacher, student = ([local_part(weight) for weight in network.parameters()] for network in networks)
        torch._foreach_lerp_(teacher, student, 1 - schedules.teacher_momentum(self.config.teacher, step))
        self.cls_balancer.after_update()
        self.patch_balancer.after_update()

    def evaluate(self, step: Step) -> Findings:
        with torch.compiler.set_stance("force_eager"):  # its batches have many sizes
            return self._evaluation.run(self.teacher, self.cls_balancer, self.patch_balancer, step)

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        prefix, collator = "teacher.backbone.", self._evaluation.collator
        names = [name.removeprefix(prefix) for name in weights if name.startswith(prefix)]
        own = LazyWeights(names, lambda name: weights[prefix + name])
        save_vit(
            self._source, self.teacher.backbone.config, own, collator.geometry, collator.config.interpolation, folder
        )

    def shard_units(self) -> list[nn.Module]:
        return [unit for network in (self.student, self.teacher) for unit in (*network.backbone.blocks, network)]

    def bf16_modules(self) -> list[nn.Module]:
        return [*self.student.backbone.blocks, *self.teacher.backbone.blocks]

    def compile_parts(self) -> None:
        for block in (*self.student.backbone.blocks, *self.teacher.backbone.blocks):
            block.run = torch.compile(block.run)

    def parameter_groups(self) -> list[ParameterGroup]:
        return schedules.parameter_groups(self.student, self.config)

    def clipping_groups(self) -> list[list[nn.Parameter]]:
        return [list(part.parameters()) for part in (self.student.backbone, *self.student.heads)]
