from dataclasses import dataclass
from pathlib import Path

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

    def check_paths(self) -> None:
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise UserError(f"model.name={self.name} has no config.json. Name the folder that holds the model.")
            if self.revision:
                raise UserError(f"model.revision applies to the hub, but {self.name} is a folder. Drop it.")
        elif self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1 or folder.is_file():
            raise UserError(f"model.name={self.name} is not a folder. Give a model's folder or a Hugging Face id.")
