"""Checks and loads the frozen models that a run names: the teacher of a distillation, and Gram's."""

from typing import Any

from safetensors.torch import load_file
from torch import nn

from harness.data.images.crop_config import CropGeometry, normalisation
from harness.distributed.device import is_simulated
from harness.errors import UserError
from harness.losses.ibot.heads import Heads, UnitFeatures, stored_heads
from harness.losses.ibot.hyperparameters import HeadConfig
from harness.losses.ibot.network import Network
from harness.models.config import check_model_name, export_or_itself
from harness.models.source import ModelSource
from harness.models.vision.backbone import Backbone
from harness.models.vision.files import load_vit, meta_vit, model_input, vit_config
from harness.models.vision.frozen import FrozenVit


def teacher_source(student: ModelSource, name: str, key: str) -> ModelSource:
    check_model_name(key, name := export_or_itself(name))
    source = student.companion(name, key)
    if vit_config(source).num_channels < vit_config(student).num_channels:
        raise UserError(f"{source.setting} reads grey images, and {student.name} colour. Choose a teacher of colour.")
    return source


def check_heads(source: ModelSource, student: HeadConfig) -> None:
    _, stored = stored_heads(source)
    if stored.counts != student.counts:
        fix = f"loss.head.prototypes={stored.prototypes}"
        if stored.counts["patch"] != stored.prototypes or student.patch_prototypes:
            fix += f" loss.head.separate=true loss.head.patch_prototypes={stored.counts['patch']}"
        raise UserError(f"The student needs as many prototypes as the heads of {source.setting} have. Set {fix}.")


def check_refreshable(source: ModelSource, student: ModelSource, geometry: CropGeometry) -> None:
    def layout(each: ModelSource) -> Any:
        config = vit_config(each)
        return config.num_attention_heads, {name: weight.shape for name, weight in meta_vit(config).named_parameters()}

    if layout(source) != layout(student) or normalisation(model_input(source)) != (geometry.mean, geometry.std):
        raise UserError(
            f"{source.setting} has other sizes or another normalisation than the student, so the averaged teacher "
            "cannot replace it. Set loss.gram.refresh_every=0."
        )


def load_frozen(source: ModelSource, student: CropGeometry) -> FrozenVit:
    return FrozenVit(Backbone(load_vit(source)), *normalisation(model_input(source)), student)


def load_without_heads(source: ModelSource, student: CropGeometry) -> Network[FrozenVit]:
    return Network(load_frozen(source, student), Heads(UnitFeatures(), None))


def load_with_heads(source: ModelSource, student: CropGeometry) -> Network[FrozenVit]:
    path, sizes = stored_heads(source)
    network = Network(vit := load_frozen(source, student), Heads.of(vit.width, sizes))
    if not is_simulated():
        heads = nn.ModuleDict({name: child for name, child in network.named_children() if child is not vit})
        with source.reporting_load_errors():
            heads.load_state_dict(load_file(path))
    return network


def leave_out_of_checkpoints(module: nn.Module) -> None:
    """It is still sharded with the loss, and a resume reads it from its source again."""

    def drop(_module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
        for name in [name for name in state if name.startswith(prefix)]:
            del state[name]

    module.register_state_dict_post_hook(drop)
