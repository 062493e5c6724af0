from pathlib import Path

import pytest
from omegaconf import OmegaConf

from harness.config.check import check
from harness.config.compose import CONF
from harness.data.images.config import ImageConfig
from harness.data.images.load import load_image_data

DEFAULTS = OmegaConf.load(CONF / "data" / "images.yaml")


@pytest.fixture
def configure(tmp_path_factory):
    """The shipped defaults, with a private cache and nothing held out."""
    cache = str(tmp_path_factory.mktemp("cache"))

    def configure(path=None, **settings):
        ours = {"path": str(path) if isinstance(path, Path) else path, "cache_dir": cache, "eval_fraction": 0}
        return check(ImageConfig, OmegaConf.to_container(OmegaConf.merge(DEFAULTS, ours, settings)))

    return configure


@pytest.fixture
def load(configure):
    return lambda path=None, channels=3, **settings: load_image_data(configure(path, **settings), channels)
