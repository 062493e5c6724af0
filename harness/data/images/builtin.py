"""Labelled images that need no download: six patterns, in random colours and at random scales."""

import numpy as np

from harness.data.images.catalog import Arrays, Tags

_COUNT, _SIDE = 3000, 32


def patterns() -> Arrays:
    """Colour says nothing of the class, so raw pixels tell the classes apart badly."""
    random = np.random.RandomState(0)  # unlike Generator's, its stream is the same in every release of numpy
    line = np.linspace(-0.5, 0.5, _SIDE)
    waves = 2 * np.pi * random.uniform(1.5, 3, (_COUNT, 1, 1))
    x = waves * (line[None, None, :] + random.uniform(-0.25, 0.25, (_COUNT, 1, 1)))
    y = waves * (line[None, :, None] + random.uniform(-0.25, 0.25, (_COUNT, 1, 1)))
    fields = {
        "checks": lambda x, y: 2 * np.sin(x) * np.sin(y),
        "columns": lambda x, y: np.sin(x),
        "diamonds": lambda x, y: np.cos(x) + np.cos(y),
        "dots": lambda x, y: np.cos(x) + np.cos(y) - 1.2,
        "rings": lambda x, y: np.sin(np.hypot(x, y)),
        "rows": lambda x, y: np.sin(y),
    }
    ink = np.empty((_COUNT, _SIDE, _SIDE, 1))
    for number, field in enumerate(fields.values()):
        own = slice(number, None, len(fields))
        ink[own, ..., 0] = (0.5 + 2 * field(x[own], y[own])).clip(0, 1)
    dark, light = (random.uniform(low, low + 110, (_COUNT, 1, 1, 3)) for low in (0, 145))
    labels = Tags(np.arange(_COUNT) % len(fields), np.array(list(fields)))
    pixels = (dark + ink * (light - dark)).round().astype(np.uint8)
    return Arrays(format="builtin", pixels=pixels, labels=labels, groups=Tags.absent(_COUNT))
