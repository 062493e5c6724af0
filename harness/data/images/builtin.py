"""Labelled images that need no download: six patterns, in random colours and at random scales."""

import numpy as np

from harness.data.images.catalog import ArrayCatalog, Categorical

_COUNT, _SIDE = 3000, 32


def patterns() -> ArrayCatalog:
    """Colour is independent of the class, so k-NN on raw pixels does badly."""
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
        rows = slice(number, None, len(fields))
        ink[rows, ..., 0] = (0.5 + 2 * field(x[rows], y[rows])).clip(0, 1)
    dark, light = (random.uniform(low, low + 110, (_COUNT, 1, 1, 3)) for low in (0, 145))
    labels = Categorical(np.arange(_COUNT) % len(fields), np.array(list(fields)))
    pixels = (dark + ink * (light - dark)).round().astype(np.uint8)
    return ArrayCatalog(format="builtin", pixels=pixels, labels=labels, groups=Categorical.absent(_COUNT))
