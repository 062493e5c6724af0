"""What `wandb agent` tells a run through the environment: its id, its sweep and its parameters."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yaml import YAMLError

from harness.config.compose import as_override
from harness.config.record import flattened, load_yaml
from harness.errors import UserError
from harness.io.files import read_lines

_RUN_ID, _SWEEP_ID, _PARAMETERS = "WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH"
_FORBIDDEN_IN_ID = ":;,#?/'"


@dataclass(frozen=True)
class Agent:
    run_id: str | None
    sweep_id: str | None = None  # None if the user has only chosen the run's id
    parameters: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_environment(cls) -> "Agent | None":
        run_id, sweep_id, path = (os.environ.get(name) or None for name in (_RUN_ID, _SWEEP_ID, _PARAMETERS))
        if run_id and set(run_id) & set(_FORBIDDEN_IN_ID):
            raise UserError(
                f"{_RUN_ID}={run_id} may not contain any of {_FORBIDDEN_IN_ID} Choose another, or unset it."
            )
        return cls(run_id, sweep_id, _read_parameters(Path(path)) if path else {}) if run_id or sweep_id else None

    def without_its_arguments(self, words: Sequence[str]) -> list[str]:
        """The agent writes Python's own forms, such as `None`, and quotes nothing. `overrides` takes their place."""
        own = {f"{name}={value}" for name, value in self.parameters.items()}
        return [word for word in words if word not in own and word.lstrip("-+") not in own]

    def overrides(self, words: Sequence[str]) -> list[str]:
        """`words` show whether the sweep's command asks Hydra to add its keys."""
        overrides = []
        for name, value in self.parameters.items():
            adds = any(each + f"{name}={value}" in words for each in ("+", "++")) and name[0] != "+"
            overrides += ["++" * adds + _override(key, each) for key, each in flattened({name: value}).items()]
        return overrides


def hide_agent_from_wandb() -> None:
    """Its client would give the agent's id to every run that this process starts. We pass it only to the right one."""
    for name in (_RUN_ID, _SWEEP_ID, _PARAMETERS):
        os.environ.pop(name, None)


def _read_parameters(path: Path) -> dict[str, Any]:
    try:
        entries = load_yaml("".join(read_lines(path))) or {}
        return {name: entry["value"] for name, entry in entries.items() if name != "wandb_version"}
    except (YAMLError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} does not hold an agent's parameters ({error!r}). Unset {_PARAMETERS}.") from None


def _override(key: str, value: Any) -> str:
    if not isinstance(value, str):
        return f"{key}={json.dumps(value, ensure_ascii=False)}"
    is_one_word = re.fullmatch(r"[\w.+-]+", value, re.ASCII)  # such as 1e-3, which a sweep's YAML file gives as text
    return f"{key}={value}" if is_one_word else as_override(key, value)
