"""Images a second, from JPEG files to DINOv2's 2 + 8 normalised crops: our collator against torchvision's transforms.

    .venv/bin/pip install --no-deps --target /tmp/peers torchvision==0.28.0
    PYTHONPATH=/tmp/peers .venv/bin/python scripts/bench/crops.py [--images FOLDER]

Every side runs on one thread, decodes with Pillow and stacks its crops. Ours also draws its masks.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from harness.config.compose import as_override
from harness.data.images.crop_config import ModelInput
from harness.data.images.load import load_image_data
from harness.data.images.multicrop import MultiCropCollator
from harness.data.randomness import StepDraws
from harness.run.spec import load_config

Side = Callable[[list[int], int], tuple[Tensor, Tensor]]  # from positions and an epoch to global and local crops
_BATCH, _TOLERANCE = 32, 0.1


def make_photos(folder: Path, count: int) -> None:
    """Of ImageNet's usual size, 500 x 375, with detail at every scale."""
    rng = np.random.default_rng(0)
    for number in range(count):
        layers = [Image.fromarray(rng.integers(256, size=(3 * n, 4 * n, 3), dtype=np.uint8)) for n in (1, 5, 25, 125)]
        pixels = sum(
            np.asarray(each.resize((500, 375)), np.float32) * share
            for each, share in zip(layers, (0.5, 0.25, 0.15, 0.1), strict=True)
        )
        Image.fromarray(pixels.astype(np.uint8)).filter(ImageFilter.SHARPEN).save(folder / f"{number}.jpg", quality=90)


def ours(config: Any, images: Any, workers: int) -> Side:
    crops = replace(config.collator, workers=workers)
    collator = MultiCropCollator(crops, crops.geometry(ModelInput(patch=16, side=224, channels=3)))

    def side(positions: list[int], epoch: int) -> tuple[Tensor, Tensor]:
        examples = [images[position] for position in positions]
        batch = collator.for_step(StepDraws(0, epoch, True, tuple(each.index for each in examples)))(examples)
        return batch.global_crops, batch.local_crops

    return side


def torchvision(images: Any, *, on_tensors: bool) -> Side:
    from torchvision.transforms import v2

    def view(size: int, area: tuple[float, float], blur: float, solarize: float) -> Any:
        return v2.Compose([
            v2.RandomResizedCrop(size, area, interpolation=v2.InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2.0))], blur),
            v2.RandomSolarize(128, solarize),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), inplace=True),
        ])  # fmt: skip

    views = [view(224, (0.32, 1), 0, 0), view(224, (0.32, 1), 0.9, 0.2), *[view(96, (0.05, 0.32), 0.5, 0)] * 8]

    def side(positions: list[int], epoch: int) -> tuple[Tensor, Tensor]:
        decoded = (Image.open(images.catalog.name(images[position].index)).convert("RGB") for position in positions)
        crops = [[each(image) for each in views] for image in (map(v2.ToImage(), decoded) if on_tensors else decoded)]
        stacks = [[own[number] for number in numbers for own in crops] for numbers in (range(2), range(2, 10))]
        return tuple(torch.stack(stack).unflatten(0, (-1, len(positions))) for stack in stacks)

    return side


def declare_missing_operators() -> None:
    """PyPI's build cannot load its operators beside a CPU build of torch. The transforms need none of them."""
    if "+cpu" in torch.__version__:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")


def summary(crops: tuple[Tensor, Tensor]) -> Tensor:
    """Contrast, sharpness and saturation. The sides draw differently, so only such means can agree."""
    return torch.stack([each for x in crops for each in (x.std(), x.diff(dim=-1).abs().mean(), x.std(dim=2).mean())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="a folder of photos; by default generated ones")
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    declare_missing_operators()
    with tempfile.TemporaryDirectory() as work:
        if not options.images:
            make_photos(Path(work), _BATCH)
        paths = as_override("data.path", str(options.images or work)), as_override("data.cache_dir", f"{work}/.cache")
        config = load_config(["loss=ibot", *paths, "data.eval_fraction=0"])
        images = load_image_data(config.data, channels=3).train
        cores = len(os.sched_getaffinity(0))
        sides = {f"ours, {n} thread(s)": ours(config, images, n) for n in (1, 2, 4, 8, 16) if n <= cores}
        sides["torchvision on Pillow images"] = torchvision(images, on_tensors=False)
        sides["torchvision on uint8 tensors"] = torchvision(images, on_tensors=True)
        seconds, summaries = {name: [] for name in sides}, dict.fromkeys(sides, 0.0)
        for turn in range(options.rounds + 1):
            positions = [(turn * _BATCH + offset) % len(images) for offset in range(min(_BATCH, len(images)))]
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                started = time.perf_counter()
                crops = sides[name](positions, turn)
                seconds[name].append(time.perf_counter() - started)
                summaries[name] += summary(crops)
    for name, own in seconds.items():
        if (gap := float((summaries[name] / next(iter(summaries.values())) - 1).abs().max())) > _TOLERANCE:
            raise SystemExit(f"The crops of {name} differ from ours by {gap:.0%}.")
        rates = [len(positions) / each for each in own[1:]]
        mean = statistics.harmonic_mean(rates)
        print(f"{name}: {mean:.1f} images/s ({min(rates):.1f} to {max(rates):.1f}); crops within {gap:.1%}")


if __name__ == "__main__":
    main()
