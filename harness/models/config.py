from dataclasses import dataclass

from harness.errors import UserError

TINY = "builtin:tiny"


@dataclass(frozen=True)
class ModelConfig:
    name: str
    revision: str | None
    trust_remote_code: bool

    def __post_init__(self) -> None:
        if self.name == TINY and (self.revision or self.trust_remote_code):
            raise UserError(
                "model=tiny is built on the spot, so model.revision and model.trust_remote_code do not apply. "
                "Drop them, or set model.name."
            )
