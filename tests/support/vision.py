"""Small vision models and trainers in this process, and shards of images."""

import io
import tarfile

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModel

from harness.config.check import check
from harness.distributed.world import World
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from tests.support.scenarios import settings_of

FAMILIES = {"dinov2_with_registers": {}, "dinov3_vit": {"num_register_tokens": 3, "intermediate_size": 24}}
SMALL = ["loss=ibot", "train.steps=10", "loader.batch_size=6", "collator.local_crops=1", "loss.monitor_images=32"]
SMALL += ["data.eval_max_examples=12", "data.bank_max_examples=40", "loss.probe.steps=5"]


def trainer_of(*overrides):
    config = check(Config, settings_of(*SMALL, *overrides))
    return build_trainer(config, prepare_data(config, World()))


def steps(trainer, first, last):
    shares = trainer.training.loader.iterate(trainer.training.plan.steps(last, after=first - 1))
    return [trainer.train_step(number, shares).numbers for number in range(first, last + 1)]


def random_vit(family, **sizes):
    torch.manual_seed(0)
    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    model = AutoModel.from_config(AutoConfig.for_model(family, **small | FAMILIES[family] | sizes))
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    return model


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = "non_blocking_copy" if (kwargs or {}).get("non_blocking") else func.overloadpacket.__name__
        self.calls.append((name, args, result, torch.backends.cuda.matmul.fp32_precision))
        return result


def encoded(image):
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write_tar(path, files, kind=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=kind) as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1.5  # a fraction needs a pax header, as webdataset's writer gives
            archive.addfile(member, io.BytesIO(content))
    return path
