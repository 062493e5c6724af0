"""The teacher's schedules and the student's parameter groups. All are pure functions of the step."""

import re
from collections import defaultdict
from functools import partial

from torch import nn

from harness.engine.config import in_steps
from harness.engine.loss import ParameterGroup, Step
from harness.engine.optim import cosine
from harness.losses.ibot.hyperparameters import GramConfig, IbotHyperparameters, TeacherConfig
from harness.losses.ibot.network import Network
from harness.models.vision.backbone import Backbone


def teacher_momentum(config: TeacherConfig, step: Step) -> float:
    return cosine(config.momentum, config.final_momentum, (step.number - 1) / step.total)


def teacher_temperature(config: TeacherConfig, step: Step) -> float:
    warmup = in_steps(config.temperature_warmup, step.total)
    done = min(max(step.number - 1, 0) / (warmup - 1), 1) if warmup > 1 else 1
    return config.temperature + done * (config.final_temperature - config.temperature)


def gram_weights(config: GramConfig, step: Step) -> tuple[float, float]:
    """That of the Gram term, and the factor on the local crops' DINO term."""
    done = min((step.number - config.start) / max(config.ramp, 1), 1) if config.has_begun(step.number) else 0
    return cosine(0, config.weight, done), cosine(1, config.local_weight, done) if done else 1.0


def parameter_groups(student: Network[Backbone], config: IbotHyperparameters) -> list[ParameterGroup]:
    """Biases, norms and LayerScale get no weight decay. Freezing sets the rate to 0, so Adam's moments still update."""
    members: dict[tuple[float, float, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in student.named_parameters():
        if name.startswith("backbone."):
            factor = config.backbone_lr_scale * _layer_factor(name, len(student.backbone.blocks), config)
            frozen_for = config.freeze_backbone
        else:
            factor, frozen_for = 1.0, config.freeze_last_layer if name.endswith((".direction", ".gain")) else 0
        members[factor, frozen_for, parameter.ndim > 1].append(parameter)
    return [
        ParameterGroup(parameters, partial(_factor, factor, frozen_for), partial(_factor, float(decays), 0))
        for (factor, frozen_for, decays), parameters in members.items()
    ]


def _layer_factor(name: str, depth: int, config: IbotHyperparameters) -> float:
    if block := re.search(r"\.layer\.(\d+)\.", name):
        return config.layer_decay ** (depth - int(block[1]))
    if ".embeddings." in name:
        return config.layer_decay ** (depth + 1) * (
            config.patch_embedding_lr_scale if ".patch_embeddings." in name else 1
        )
    return 1.0


def _factor(factor: float, zero_for: float, step: Step) -> float:
    return factor if step.number > in_steps(zero_for, step.total) else 0.0
