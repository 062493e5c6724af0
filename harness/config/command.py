"""A training command line: the keys that it sweeps, and the config of each of its jobs."""

import copy
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from harness.config import hydra_keys
from harness.config.compose import Composer, composition_errors, escaped, interpolating, parse
from harness.errors import UserError

MAX_JOBS = 10_000

Point = Mapping[str, str]  # for each swept key, the override that gives it one job's value


@dataclass(frozen=True)
class SweptKey:
    override: Override

    @property
    def name(self) -> str:
        return self.override.key_or_group

    def at(self, value: object) -> str:
        return f"{self.override.get_key_element()}={value}"

    def choices(self) -> list[str]:
        """As overrides. Of an interval, its two ends."""
        if isinstance(interval := self.override.value(), IntervalSweep):
            return [self.at(interval.start), self.at(interval.end)]
        values = list(itertools.islice(self.override.sweep_string_iterator(), MAX_JOBS + 1))
        if not values:
            raise UserError(f"{self.override.input_line} has no value. Give it at least one.")
        return list(map(self.at, dict.fromkeys(values)))


class Command:
    """`multirun` is the flag -m; None leaves it to `hydra.mode`."""

    def __init__(self, composer: Composer, overrides: Sequence[str], *, multirun: bool | None) -> None:
        self.composer, self.loader = composer, composer.loader()
        self._parse = cache(lambda line: parse([line], self.loader)[0])
        self._is_group = cache(lambda key: bool(self.loader.get_group_options(key)))
        self._composed: dict[tuple[str, ...], tuple[DictConfig, list[Override]]] = {}
        self._overrides = self._each_key_once(overrides)
        hydra_keys.check_overrides(self._overrides)
        first = self._compose(self.first_point())
        self.is_sweep = first.hydra.mode == RunMode.MULTIRUN if multirun is None else multirun
        if self.is_sweep and (declared := first.hydra.sweeper.get("params")):
            self._overrides = self._each_key_once([*(f"{key}={each}" for key, each in declared.items()), *overrides])
            first = self._compose(self.first_point())
        if self.swept and not self.is_sweep:
            line = self.swept[0].override.input_line
            raise UserError(
                f"{line} has several values. To sweep over them, put -m before the overrides. A list is written "
                "key=[a,b], and text with a comma \"key='a,b'\"."
            )
        self.root = copy.deepcopy(first)  # what Hydra's callbacks and plug-ins get; it has the first job's values
        self.root.hydra.mode = RunMode.MULTIRUN if self.is_sweep else RunMode.RUN
        self.root.hydra.overrides.task = self.task_overrides({})
        hydra_keys.check_section(self.root.hydra)

    @property
    def swept(self) -> list[SweptKey]:
        return [SweptKey(each) for each in self._overrides if each.is_sweep_override()]

    def first_point(self) -> Point:
        return {key.name: key.choices()[0] for key in self.swept}

    def grid(self) -> list[Point]:
        choices = {key.name: key.choices() for key in self.swept}
        if math.prod(map(len, choices.values())) > MAX_JOBS:
            raise UserError(f"That is more than {MAX_JOBS:,} jobs. Sweep fewer values, or use search=optuna.")
        return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]

    def probes(self) -> list[Point]:
        """Where the jobs are not known in advance, these try each choice and both ends of each range once."""
        first, points = self.first_point(), list[Point]()
        for key in self.swept:
            others = key.choices()[1:]
            points += [{**first, key.name: each} for each in (others[-1:] if key.override.is_range_sweep() else others)]
        return [first, *points]

    def task_overrides(self, point: Point) -> list[str]:
        return [str(each.input_line) for each in self._at(point) if not each.is_hydra_override()]

    def config(self, point: Point, number: int = 0, folder: Path | None = None) -> DictConfig:
        """With Hydra's own section. Later calls change it, so copy what you keep."""
        config, task = self._compose(point), [each for each in self._at(point) if not each.is_hydra_override()]
        if folder:
            config = copy.deepcopy(config)
            config.hydra.runtime.output_dir = escaped(str(folder))
        elif self.is_sweep:
            config.hydra.runtime.output_dir = "${absolute:${hydra.sweep.dir},${hydra.sweep.subdir}}"
        hydra, naming = config.hydra, config.hydra.job.config.override_dirname
        hydra.mode, hydra.overrides.task = self.root.hydra.mode, self.task_overrides(point)
        hydra.job.num = hydra.job.id = number
        hydra.job.override_dirname = get_overrides_dirname(task, naming.exclude_keys, naming.item_sep, naming.kv_sep)
        return config

    def set_environment(self) -> None:
        """Apply `hydra.job.env_set` now, since libraries read their variables when they are imported."""
        per_job = self.per_job_variables
        with composition_errors():
            variables = self.root.hydra.job.env_set
            os.environ.update({name: str(variables[name]) for name in variables if name not in per_job})

    @property
    def per_job_variables(self) -> list[str]:
        variables = self.root.hydra.job.env_set
        return [name for name in variables if OmegaConf.is_interpolation(variables, name)]

    @property
    def variables_from_keys(self) -> list[str]:
        """Those that refer to a key outside `hydra`, as ${seed} does. Hydra resolves them without it, and fails."""
        with interpolating(self.root):
            alone = OmegaConf.masked_copy(self.root, "hydra").hydra.job.env_set
            found = partial(OmegaConf.select, alone, throw_on_resolution_failure=False)
            return [name for name in self.per_job_variables if found(name) is None]

    def _each_key_once(self, lines: Sequence[str]) -> list[Override]:
        """The last override of a swept key counts, as it does for any other."""
        parsed = list(map(self._parse, lines))
        swept = {each.key_or_group for each in parsed if each.is_sweep_override()}
        last = {each.key_or_group: place for place, each in enumerate(parsed) if each.key_or_group in swept}
        return [each for place, each in enumerate(parsed) if last.get(each.key_or_group, place) == place]

    def _at(self, point: Point) -> list[Override]:
        return [self._parse(point[key]) if (key := each.key_or_group) in point else each for each in self._overrides]

    def _compose(self, point: Point) -> DictConfig:
        """Hydra takes 0.15 s, so jobs that differ only in plain values share one config, which is updated in place."""
        overrides = self._at(point)
        shape = tuple(
            each.key_or_group if each.key_or_group in point and self._is_plain(each) else str(each.input_line)
            for each in overrides
        )
        if shape not in self._composed:
            self._composed[shape] = self.composer.load(self.loader, overrides), overrides
        config, applied = self._composed[shape]
        self._composed[shape] = config, overrides
        with composition_errors(), flag_override(config, "struct", False):
            for old, new in zip(applied, overrides, strict=True):
                if old is not new:
                    OmegaConf.update(config, new.key_or_group, new.value())
        return config

    def _is_plain(self, override: Override) -> bool:
        """Whether it only sets one value, which no other override touches."""
        key, value = override.key_or_group, override.value()
        others: Any = (each.key_or_group for each in self._overrides if each.key_or_group != key)
        overlaps = any(key.startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)
        return not (overlaps or override.is_delete() or isinstance(value, dict) or self._is_group(key))
