"""Distillation from a backbone that has no heads: the student learns its features, through a linear map."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from harness.distributed.tensors import move
from harness.distributed.world import World
from harness.engine.loss import Output, Ratio, Step
from harness.losses.ibot.loss import IbotInputs, IbotLoss
from harness.losses.ibot.network import NetworkOutput
from harness.losses.ibot.targets import GlobalBatchInfo, mean_row
from harness.losses.ibot.terms import FactoredLogits
from harness.losses.ibot.views import Views

_MIN_LENGTH = 1e-3  # or, among equal features, rounding errors would be scaled up into targets


class FeatureMatchingLoss(IbotLoss):
    """DINO's and iBOT's terms, with their weights and denominators, and 1 - cosine in place of the cross-entropy."""

    def _targets(
        self, teacher_views: list[Views], global_batch: GlobalBatchInfo, step: Step
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        assert self.frozen_teacher is not None
        outputs = [self.frozen_teacher(move(views, step.world.device)) for views in teacher_views]
        cls, patches = zip(*((output.cls.features, output.patches.features) for output in outputs), strict=True)
        return _centred(cls, step.world), _centred(patches, step.world)

    def _imitation(self, output: NetworkOutput, inputs: IbotInputs) -> Output:
        """A global crop is matched with the teacher's view of itself, and a local one with both global crops."""
        images, targets = len(inputs.positions), inputs.cls_targets[:]
        cls = _unit_features(output.cls)
        of_global = _distance(cls[: 2 * images], targets).sum()
        both = (targets[:images] + targets[images:]) / 2
        of_local = 2 * _distance(cls[2 * images :].view(-1 if images else 0, *both.shape), both).sum()
        patches = (inputs.patch_weights * _distance(_unit_features(output.patches), inputs.patch_targets[:])).sum()
        return Output(
            terms={
                "dino": self.config.dino_weight * (of_global + inputs.local_weight * of_local),
                "ibot": self.config.ibot_weight * patches,
            },
            metrics={
                "cls_distance": Ratio(of_global + of_local, inputs.denominators["dino"]),
                "patch_distance": Ratio(patches, inputs.patch_weights.sum()),
            },
        )


def _centred(parts: Sequence[Tensor], world: World) -> list[Tensor]:
    """At unit length, after the step's mean is subtracted. On a narrow domain that mean is most of every feature."""
    mean = mean_row(parts, world)
    return [functional.normalize(part - mean, dim=1, eps=_MIN_LENGTH) for part in parts]


def _unit_features(factors: FactoredLogits) -> Tensor:
    return functional.normalize(functional.linear(*factors).float(), dim=1)


def _distance(unit: Tensor, targets: Tensor) -> Tensor:
    return 1 - (unit * targets).sum(-1)
