import importlib.util
import os
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Literal

from harness.config.fields import Count, Positive, PositiveInt, default_of
from harness.config.targets import register
from harness.errors import UserError
from harness.io.paths import suggestion

TINY = "builtin:tiny"
NEW_VIT = "builtin:vit"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

DtypeName = Literal["bfloat16", "float16", "float32"]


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
        check_model_name("model.name", self.name)
        if self.revision and Path(self.name).expanduser().is_dir():
            raise UserError(f"model.revision applies to the hub, but {self.name} is a folder. Drop it.")


def export_or_itself(name: str) -> str:
    """Where a model is wanted, a run stands for its `export/`."""
    return str(export) if (export := Path(name).expanduser() / "export").is_dir() else name


def check_model_name(key: str, name: str) -> None:
    folder = Path(name).expanduser()
    if not folder.is_dir() and (_looks_like_a_path(name) or folder.is_file()):
        raise UserError(f"{key}={name} is not a folder. Give a model's folder or a Hugging Face id.")
    if (folder / ADAPTER_CONFIG).is_file():
        raise UserError(
            f"{key}={name} is an adapter, not a model. Make a model of it with `harness export RUN --merge`, "
            f"or train it further with adapter=lora adapter.warm_start={name}."
        )
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise UserError(f"{key}={name} has no config.json. Name the folder that holds the model.")


@dataclass(frozen=True)
class AdapterConfig:
    kind: Literal["none", "lora"] = "none"
    rank: PositiveInt = 16
    alpha: PositiveInt = 32
    target_modules: list[str] | None = None
    target_parameters: list[str] = field(default_factory=list)
    dropout: float = 0.0
    warm_start: str | None = None

    def __post_init__(self) -> None:
        if self.kind == "none" and vars(self) != {each.name: default_of(each) for each in fields(self)}:
            raise UserError("The keys under `adapter` have no effect with adapter=none. Use adapter=lora.")
        if self.dropout:
            raise UserError(
                "adapter.dropout would draw from each rank's own random stream, so the result would depend on the "
                "layout. Set it to 0, and regularise with optim.weight_decay or a lower adapter.rank."
            )

    @property
    def enabled(self) -> bool:
        return self.kind != "none"

    @property
    def start(self) -> str | None:
        """`warm_start`, or its `export/` if it is a run."""
        return self.warm_start and export_or_itself(self.warm_start)

    def check_paths(self) -> None:
        if self.enabled and importlib.util.find_spec("peft") is None:
            raise UserError("adapter=lora needs peft. Install it with: pip install peft")
        if not self.start:
            return
        folder = Path(self.start).expanduser()
        if folder.exists() or _looks_like_a_path(self.start):
            for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                if not (folder / file).is_file():
                    raise UserError(
                        f"adapter.warm_start={self.warm_start} has no {file}. Name a folder that peft saved "
                        "in safetensors format, or a finished run with adapter=lora."
                    )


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
    registers: Count = 0
    rope: bool = False

    def __post_init__(self) -> None:
        for total, divisor in (("width", "heads"), ("image_size", "patch_size")):
            if getattr(self, total) % getattr(self, divisor):
                raise UserError(
                    f"model.vit.{total}={getattr(self, total)} must be a multiple of "
                    f"model.vit.{divisor}={getattr(self, divisor)}. Change one of them."
                )
        if self.rope and (head := self.width // self.heads) % 4:
            raise UserError(f"RoPE needs heads whose size is a multiple of 4, not {head}. Change model.vit.heads.")
        if self.channels not in (1, 3):
            raise UserError(f"model.vit.channels={self.channels} is not valid: it must be 1 (grey) or 3 (colour).")


@register("vit")
@dataclass(frozen=True)
class VitConfig(ModelConfig):
    """A vision transformer to train from scratch, unless `name` is changed to that of a pretrained one."""

    vit: VitSizes
