"""The objective of DINOv2 and DINOv3. Targets and KoLeo's neighbours are those of the global batch, on any layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from harness.data.images.multicrop import CropBatch
from harness.distributed.tensors import local_part, move
from harness.engine.loss import Loss, Output, ParameterGroup, Prepared, Ratio, Step
from harness.engine.observer import Findings
from harness.losses.ibot import schedules, terms
from harness.losses.ibot.evaluation import Evaluation
from harness.losses.ibot.gram import GramAnchor, gram
from harness.losses.ibot.heads import save_heads
from harness.losses.ibot.hyperparameters import IbotHyperparameters
from harness.losses.ibot.network import Network, NetworkOutput, frozen_copy
from harness.losses.ibot.targets import GlobalBatchInfo, TeacherTargets, make_normalizer
from harness.losses.ibot.views import Draws, Patches, Views
from harness.models.saving import weights_under
from harness.models.source import ModelSource
from harness.models.vision.backbone import Backbone
from harness.models.vision.blocks import Block
from harness.models.vision.files import save_vit
from harness.models.vision.frozen import FrozenVit
from harness.trace import scope

Targets = TeacherTargets | Tensor  # a slice of either is a tensor of rows


@dataclass(frozen=True)
class IbotInputs:
    """The student's inputs and targets for one micro-batch."""

    views: Views
    cls_targets: Targets
    patch_targets: Targets
    patch_weights: Tensor
    denominators: dict[str, float]
    global_batch: GlobalBatchInfo
    positions: Tensor  # of its images in `global_batch.images`
    koleo: terms.Koleo | None  # precomputed, only under gradient accumulation
    gram_views: Views | None  # once Gram anchoring has begun
    gram_weight: float
    local_weight: float


class IbotLoss(Loss[CropBatch, IbotInputs]):
    """`teacher` is the student's moving average. It gives the targets, unless there is a `frozen_teacher`."""

    not_inherited = ("gram.",)

    def __init__(
        self,
        config: IbotHyperparameters,
        student: Network[Backbone],
        evaluation: Evaluation,
        source: ModelSource,
        own_rows: Mapping[str, Tensor] | None = None,  # of the weights that are on the meta device
        frozen_teacher: Network[FrozenVit] | None = None,
        gram: GramAnchor | None = None,
    ) -> None:
        super().__init__()
        self.config, self._evaluation, self._source = config, evaluation, source
        self.student, self.teacher = student, frozen_copy(student)
        self.frozen_teacher, self.gram = frozen_teacher, gram
        self.cls_balancer, self.patch_balancer = (make_normalizer(config, each) for each in config.head.counts.values())
        self._own_rows = {name: own_rows[name] for name, _ in self.named_parameters()} if own_rows else {}
        for block in student.backbone.blocks:
            block.checkpointed = config.activation_checkpointing

    def initial_rows(self, name: str, rows: slice) -> Tensor:
        return self._own_rows.pop(name)

    def prepare(self, batches: Sequence[CropBatch], step: Step) -> list[Prepared[IbotInputs]]:
        self.cls_balancer.before_step()
        self.patch_balancer.before_step()
        if self.gram and step.training:
            self.gram.before_step(step.number, self.teacher.backbone)
        global_batch = GlobalBatchInfo.gather(batches, step, self.config.koleo_group_size)
        device = step.world.device  # up to three passes read the global crops, so they are copied here, once
        batches = [replace(batch, global_crops=move(batch.global_crops, device)) for batch in batches]
        teacher_views = list(map(self._teacher_views, batches))
        draws = [Draws.of(batch, self.student.backbone, self.config, step) for batch in batches]
        with scope("teacher"):
            cls_targets, patch_targets = self._targets(teacher_views, global_batch, step)
        koleo = None
        if global_batch.accumulates and self._has_koleo(global_batch):
            koleo = self._precompute_koleo(batches, draws, global_batch)
        anchor = self.gram if self.config.gram.has_begun(step.number) else None
        weights = schedules.gram_weights(self.config.gram, step)

        prepared = []
        for number, batch in enumerate(batches):
            images, positions = len(batch.loaded), global_batch.positions(batch)
            views = self._student_views(batch, draws[number], local=True, patches="all" if anchor else "masked")
            gram_views = Views.of([batch.for_frozen], batch.masks, anchor.teacher, patches="all") if anchor else None
            denominators: dict[str, float] = {
                "dino": images * (2 + 2 * len(batch.local_crops)),
                "ibot": 2 * images,
                "koleo": images * self._has_koleo(global_batch),
                **({"gram": 2 * images * bool(anchor)} if self.gram else {}),
            }
            inputs = IbotInputs(
                views,
                cls_targets[number],
                patch_targets[number],
                terms.patch_weights(batch.masks.flatten(0, 1)),
                denominators,
                global_batch,
                positions,
                koleo.of(positions) if koleo else None,
                gram_views,
                *weights,
            )
            flops = self._flops(views, teacher_views[number], gram_views) if images else 0.0
            prepared.append(Prepared(inputs, denominators, flops=flops))
        return prepared

    def forward(self, inputs: IbotInputs) -> Output:
        images, anchors = len(inputs.positions), None
        if self.gram and inputs.gram_views:
            with scope("teacher"):
                anchors = self.gram.targets(inputs.gram_views)
        output = self.student(inputs.views)
        others = {"koleo": self._koleo(output.cls_tokens[: 2 * images].unflatten(0, (2, images)), inputs)}
        if anchors is not None:
            others["gram"] = gram(output.patch_tokens.unflatten(0, anchors.shape[:2]), anchors)
        elif self.gram:
            others["gram"] = torch.zeros_like(others["koleo"])
        imitation = self._imitation(output, inputs)
        weights = {"koleo": self.config.koleo_weight, "gram": inputs.gram_weight}
        return Output(
            {**imitation.terms, **{name: weights[name] * term for name, term in others.items()}},
            {**imitation.metrics, **{name: Ratio(term, inputs.denominators[name]) for name, term in others.items()}},
        )

    def _imitation(self, output: NetworkOutput, inputs: IbotInputs) -> Output:
        """The two terms in which the student predicts the teacher."""
        config, denominators, cls_targets = self.config, inputs.denominators, inputs.cls_targets[:]
        temperature, chunk_size = config.student_temperature, config.chunk_size
        dino = terms.dino(output.cls, cls_targets, temperature, chunk_size, inputs.local_weight)
        ibot = terms.ibot(output.patches, inputs.patch_targets, inputs.patch_weights, temperature, chunk_size)
        return Output(
            terms={"dino": config.dino_weight * dino.total, "ibot": config.ibot_weight * ibot},
            metrics={
                "dino_global": Ratio(dino.of_global, denominators["dino"]),
                "dino_local": Ratio(dino.of_local, denominators["dino"]),
                "ibot": Ratio(ibot, denominators["ibot"]),
                "target_entropy": Ratio(terms.entropy(cls_targets), len(cls_targets)),
            },
        )

    def _student_views(self, batch: CropBatch, draws: Draws, *, local: bool, patches: Patches) -> Views:
        """In a distillation the masks hide nothing, and only choose the patches that are scored."""
        stacks = [batch.global_crops, batch.local_crops][: 1 + local]
        hidden = torch.zeros_like(batch.masks) if self.frozen_teacher else batch.masks
        return Views.of(stacks, batch.masks, self.student.backbone, hidden=hidden, patches=patches, draws=draws)

    def _teacher_views(self, batch: CropBatch) -> Views:
        if self.frozen_teacher is None:
            return Views.of([batch.global_crops], batch.masks, self.teacher.backbone)
        return Views.of([batch.for_frozen], batch.masks, self.frozen_teacher.backbone)

    def _flops(self, views: Views, teacher_views: Views, gram_views: Views | None) -> float:
        teacher = (self.frozen_teacher or self.teacher).forward_flops(teacher_views)
        anchor = gram_views.forward_flops(self.gram.teacher) if self.gram and gram_views else 0
        return 3 * self.student.forward_flops(views) + teacher + anchor

    def _targets(
        self, teacher_views: list[Views], global_batch: GlobalBatchInfo, step: Step
    ) -> tuple[Sequence[Targets], Sequence[Targets]]:
        """Runs the teacher, and keeps only its bottleneck features."""
        cls, patches = [], []
        for views in teacher_views:
            output = (self.frozen_teacher or self.teacher)(move(views, step.world.device))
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
        self, batches: Sequence[CropBatch], draws: list[Draws], global_batch: GlobalBatchInfo
    ) -> terms.Koleo:
        """An image's neighbour may be in a later micro-batch, so the student first runs on all global crops."""
        tokens = []
        for batch, own in zip(batches, draws, strict=True):
            views = self._student_views(batch, own, local=False, patches="none")
            output = self.student(move(views, global_batch.world.device))
            tokens.append(output.cls_tokens.unflatten(0, (2, len(batch.loaded))))
        positions = torch.cat([global_batch.positions(batch) for batch in batches])
        return terms.Koleo.at(global_batch.all_gather(torch.cat(tokens, dim=1), positions), global_batch.groups)

    def _koleo(self, tokens: Tensor, inputs: IbotInputs) -> Tensor:
        if not self._has_koleo(global_batch := inputs.global_batch):
            return tokens.new_zeros((), dtype=torch.float32)
        # Without accumulation every rank runs this forward pass exactly once, so it may contain a collective.
        own = inputs.positions
        koleo = inputs.koleo or terms.Koleo.at(global_batch.all_gather(tokens, own), global_batch.groups).of(own)
        return koleo.attach_to(tokens.float())

    def after_update(self, step: Step) -> None:
        networks = self.teacher, self.student  # FSDP shards both alike
        teacher, student = ([local_part(weight) for weight in network.parameters()] for network in networks)
        torch._foreach_lerp_(teacher, student, 1 - schedules.teacher_momentum(self.config.teacher, step))
        self.cls_balancer.after_update()
        self.patch_balancer.after_update()

    def evaluate(self, step: Step) -> Findings:
        normalizers = {} if self.config.matches_features else {"cls": self.cls_balancer, "patch": self.patch_balancer}
        with torch.compiler.set_stance("force_eager"):  # its batches have many sizes
            return self._evaluation.run(self.teacher, normalizers, step)

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        collator, config = self._evaluation.collator, self.teacher.backbone.config
        teacher, backbone = weights_under("teacher.", weights), weights_under("teacher.backbone.", weights)
        save_vit(self._source, config, backbone, collator.geometry, collator.config.interpolation, folder)
        if not self.config.matches_features:
            heads = [name for name in teacher if name.startswith(("cls_head.", "patch_head."))]
            save_heads({name: teacher[name] for name in heads}, folder)

    def shard_units(self) -> list[nn.Module]:
        networks = self.student, self.teacher, self.frozen_teacher, self.gram and self.gram.teacher
        return [unit for network in networks if network for unit in (*_blocks(network), network)]

    def bf16_modules(self) -> list[nn.Module]:
        return [*_blocks(self)]

    def compile_parts(self) -> None:
        for block in _blocks(self):
            block.run = torch.compile(block.run)

    def parameter_groups(self) -> list[ParameterGroup]:
        return schedules.parameter_groups(self.student, self.config)

    def clipping_groups(self) -> list[list[nn.Parameter]]:
        return [list(part.parameters()) for part in (self.student.backbone, *self.student.heads)]


def _blocks(module: nn.Module) -> list[Block]:
    return [each for each in module.modules() if isinstance(each, Block)]
