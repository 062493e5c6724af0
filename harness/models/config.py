import os
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from harness.config.fields import Positive, PositiveInt
from harness.config.targets import register
from harness.errors import UserError
from harness.io.paths import suggestion

TINY = "builtin:tiny"
NEW_VIT = "builtin:vit"


@dataclass(frozen=True)
class ModelConfig:
    name: str
    revision: str | None
    trust_remote_code: bool
    _: KW_ONLY
    tokenizer: str | None = None
    chat_template: str | None = None
    added_tokens: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not all(token.strip() for token in self.added_tokens):
            raise UserError("model.added_tokens holds a token that is empty or only white space. Remove it.")
        if self.is_builtin and (self.revision or self.trust_remote_code):
            raise UserError(
                f"{self.name} is a built-in model, so model.revision and model.trust_remote_code do not apply. "
                "Drop them, or set model.name."
            )

    @property
    def is_builtin(self) -> bool:
        return self.name in (TINY, NEW_VIT)

    @property
    def text_keys(self) -> list[str]:
        """Those that are set, of the keys that change the tokeniser."""
        return [f"model.{key}" for key in ("tokenizer", "chat_template", "added_tokens") if getattr(self, key)]

    def check_paths(self) -> None:
        for key, name in (("tokenizer", self.tokenizer), ("chat_template", self.chat_template)):
            path = Path(os.path.expanduser(name or ""))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
            is_path = name and (
                _looks_like_a_path(name) or path.suffix in (".jinja", ".jinja2", ".j2", ".json", ".txt")
            )
            if is_path and not path.exists():
                raise UserError(f"model.{key}={name} does not exist. {suggestion(path)}")
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise UserError(f"model.name={self.name} has no config.json. Name the folder that holds the model.")
            if self.revision:
                raise UserError(f"model.revision applies to the hub, but {self.name} is a folder. Drop it.")
        elif _looks_like_a_path(self.name) or folder.is_file():
            raise UserError(f"model.name={self.name} is not a folder. Give a model's folder or a Hugging Face id.")


def _looks_like_a_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


@dataclass(frozen=True)
class VitSizes:
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    mlp_ratio: PositiveInt
    swiglu: bool
    patch_size: PositiveInt
    image_size: PositiveInt
    channels: PositiveInt
    layer_scale: Positive

    def __post_init__(self) -> None:
        for total, divisor in (("width", "heads"), ("image_size", "patch_size")):
            if getattr(self, total) % getattr(self, divisor):
                raise UserError(
                    f"model.vit.{total}={getattr(self, total)} must be a multiple of "
                    f"model.vit.{divisor}={getattr(self, divisor)}. Change one of them."
                )
        if self.channels not in (1, 3):
            raise UserError(f"model.vit.channels={self.channels} is not valid: it must be 1 (grey) or 3 (colour).")


@register("vit")
@dataclass(frozen=True)
class VitConfig(ModelConfig):
    """A vision transformer to train from scratch, unless `name` is changed to that of a pretrained one."""

    vit: VitSizes
