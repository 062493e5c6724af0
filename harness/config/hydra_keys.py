"""Refuses the settings of Hydra's own that cannot work here, or that Hydra would accept and then ignore."""

import re
from collections.abc import Sequence

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from harness.errors import UserError

_SET_BY_HYDRA = re.compile(r"hydra\.(runtime|overrides|job\.(num|id|override_dirname|config_name))(\..*)?")
_SET_BY_THE_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def check_overrides(overrides: Sequence[Override]) -> None:
    for override in overrides:
        key = override.key_or_group
        if _SET_BY_HYDRA.fullmatch(key):
            raise UserError(f"{key} is set by Hydra, which would overwrite your value. Drop it.")
        if override.is_sweep_override() and (override.is_hydra_override() or key.startswith(("search", "sweep."))):
            raise UserError(f"{key} holds for a whole launch, so it cannot be swept. Give it one value.")


def check_section(hydra: DictConfig) -> None:
    for name in filter(hydra.job.env_set.keys().__contains__, _SET_BY_THE_LAUNCHER):
        key = "env_copy" if name in hydra.job.env_copy else "env_set"
        raise UserError(f"hydra.job.{key} names {name}, by which the ranks find each other. Leave it to torchrun.")


def has_own_launcher(hydra: DictConfig) -> bool:
    return not hydra.launcher._target_.endswith(".BasicLauncher")


def has_own_sweeper(hydra: DictConfig) -> bool:
    return not hydra.sweeper._target_.endswith(".BasicSweeper")
