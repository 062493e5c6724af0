"""Hydra's `key=value` words, read and written without composing a config."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from harness.errors import UserError


def value_of(key: str, overrides: Sequence[str]) -> Any:
    """What the last override of `key` says, without composing. None if there is none."""
    named = [each for each in overrides if each.lstrip("+").startswith(f"{key}=")]
    return next(parsed(named[-1:])).value() if named else None


def as_override(key: str, text: str) -> str:
    """Quoted where Hydra would read the text as a number, a list or a sweep, or not at all."""
    if re.fullmatch(r"[\w./-]*/[\w./-]*", text, re.ASCII):
        return f"{key}={text}"
    return f"{key}={QuotedString(text, Quote.single).with_quotes()}"


def check_output_folder(overrides: Sequence[str], *, sweep: bool) -> None:
    """Hydra makes the folder itself, and would answer a failure with a traceback."""
    key = f"hydra.{'sweep' if sweep else 'run'}.dir"
    folder = str(value_of(key, overrides) or "outputs")
    fixed = Path(folder.partition("${")[0]).absolute()
    existing = next(path for path in (fixed, *fixed.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(f"The run cannot be written under {existing}, which is no writable folder. Set {key}.")


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job. A continuous range, which only an adaptive sweeper can draw from, is left out."""
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [as_typed(override)]
        for override in parsed(overrides)
        if not override.is_interval_sweep()
    ]
    return [list(job) for job in itertools.product(*choices)]


def parsed(overrides: Sequence[str]) -> Iterator[Override]:
    hydra = GlobalHydra.instance()
    parser = OverridesParser.create(hydra.config_loader() if hydra.is_initialized() else None)
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise UserError(f"'{override}' is not an override. Write key=value, with no space around the =.")
        try:
            yield parser.parse_overrides([override])[0]
        except HydraException as error:
            raise UserError(
                f"Hydra cannot read {override}. Quote a value that holds brackets, =, ~ or accents twice: "
                f"\"{key}='{value}'\""
            ) from error


def as_typed(override: Override) -> str:
    return str(override.input_line)
