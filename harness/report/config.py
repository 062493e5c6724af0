from dataclasses import dataclass
from typing import Literal

from harness.config.fields import Positive, PositiveInt
from harness.errors import UserError

_FORBIDDEN_IN_PROJECT = "/\\,#?%:"
_MAX_TAG_LENGTH = 64
MAX_NAME_LENGTH = 128


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str | None
    entity: str | None
    tags: list[str]
    timeout: Positive
    pictures: bool
    artifact: bool
    name: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        if self.project and set(self.project) & set(_FORBIDDEN_IN_PROJECT):
            raise UserError(
                f"wandb.project={self.project} may not contain any of {_FORBIDDEN_IN_PROJECT} "
                "Remove them; a team goes in wandb.entity."
            )
        if any(not 0 < len(tag) <= _MAX_TAG_LENGTH for tag in self.tags):
            raise UserError(f"Each of wandb.tags must have 1 to {_MAX_TAG_LENGTH} characters.")
        for key, text in (("name", self.name), ("group", self.group)):
            if text is not None and not 0 < len(text) <= MAX_NAME_LENGTH:
                raise UserError(f"wandb.{key} must have 1 to {MAX_NAME_LENGTH} characters, or be null.")


@dataclass(frozen=True)
class LogConfig:
    every: PositiveInt = 1
