"""`resume=RUN` and `repeat=RUN`: a job whose config is a run's recorded one, with the new overrides on top."""

import copy
import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.run.compose import Composer
from harness.run.overrides import value_of
from harness.run.record import RunRecord
from harness.run.redact import HIDDEN
from harness.run.settings import Plain, rebased, with_absolute_paths

_OF_ONE_ATTEMPT = ("resume", "repeat", "train.stop_after")


@dataclass(frozen=True)
class Recorded:
    record: RunRecord
    in_place: bool  # a resume
    composer: Composer
    overrides: list[str]  # the recorded ones and the new
    settings: Plain

    @classmethod
    def named_in(cls, overrides: Sequence[str], composer: Composer) -> "Recorded | None":
        resume, repeat = value_of("resume", overrides), value_of("repeat", overrides)
        in_place = resume not in (None, "auto")
        if not in_place and repeat is None:
            return None
        if in_place and repeat is not None:
            raise UserError("resume=RUN continues a run, and repeat=RUN starts it anew. Drop one of them.")
        record = RunRecord(Path(str(resume if in_place else repeat)).absolute())
        if record.checkpoint:
            raise UserError(
                f"A run continues from its newest whole checkpoint. Name its folder, {record.path}; to go back "
                "further, first move the newer checkpoints away."
            )
        folder = value_of("hydra.run.dir", overrides)
        if in_place and folder is not None and Path(str(folder)).resolve() != record.path.resolve():
            raise UserError(f"resume={resume} continues in its own folder. Drop hydra.run.dir={folder}.")
        return cls.of(record, overrides, composer, in_place=in_place)

    @classmethod
    def of(
        cls, record: RunRecord, overrides: Sequence[str], composer: Composer, *, in_place: bool = False
    ) -> "Recorded":
        if "overrides" not in record.facts:
            raise UserError(f"The run in {record.path} ended before it recorded its command. Start it again.")
        composer = composer if composer != Composer() else Composer(**record.facts["composer"])

        own = [each for each in record.facts["overrides"] if not _key(each).startswith((*_OF_ONE_ATTEMPT, "hydra"))]
        merged = list({_key(override): override for override in [*own, *overrides]}.values())
        wanted = composer.compose(merged)
        same_model = wanted["model"]["name"] == record.settings["model"]["name"]
        settings = rebased(_portable(record, same_model=same_model), composer.compose(own), wanted)
        for key in [*_OF_ONE_ATTEMPT, *map(_key, overrides)]:
            _copy_value(key, wanted, settings)  # also where it equals today's default
        for key in _hidden_keys(settings):
            raise UserError(f"{key} looked like a secret, so {record.path} does not record it. Set it again.")
        return cls(record, in_place, composer, merged, settings)


def _portable(record: RunRecord, *, same_model: bool) -> Plain:
    """With the model at its recorded revision, and with paths that hold in this working directory."""
    settings, began_in = copy.deepcopy(record.settings), Path(record.facts["working_directory"])
    if Path.cwd() != began_in:
        settings = with_absolute_paths(settings, began_in, local_model=record.has_local_model)
    if record.revision and ":" not in record.revision:  # a commit of the hub
        settings["model"]["revision"] = record.revision if same_model else None
    return settings


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _copy_value(key: str, source: Plain, target: Plain) -> None:
    *sections, name = key.split(".")
    with suppress(KeyError, TypeError):  # a config group, or one of Hydra's own keys
        value = functools.reduce(dict.__getitem__, sections, source)[name]
        if not isinstance(value, dict):
            functools.reduce(dict.__getitem__, sections, target)[name] = value


def _hidden_keys(node: Any, key: str = "") -> Iterator[str]:
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _hidden_keys(value, f"{key}.{name}".lstrip("."))
    elif isinstance(node, str) and HIDDEN in node:
        yield key
