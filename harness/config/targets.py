"""What `_target_` may name: a built-in part by its short name, or a user's class or function by its dotted path."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from harness.errors import UserError, nearest

T = TypeVar("T")

TARGET = "_target_"
BUILTIN_TARGETS: dict[str, type] = {}

# Version 0.1 named built-in parts by these paths, so its run folders and users' config files hold them.
OLD_PATHS = {
    "harness.data.config.TextConfig": "text",
    "harness.data.images.config.ImageConfig": "images",
    "harness.data.images.crop_config.MultiCropConfig": "multicrop",
    "harness.data.loader_config.PackedConfig": "packed",
    "harness.data.loader_config.PaddedConfig": "padded",
    "harness.data.loader_config.SingleConfig": "single",
    "harness.losses.draft.config.DFlashConfig": "dflash",
    "harness.losses.draft.config.DominoConfig": "domino",
    "harness.losses.draft.config.DPaceConfig": "dpace",
    "harness.losses.draft.config.DSparkConfig": "dspark",
    "harness.losses.ibot.config.IbotConfig": "ibot",
    "harness.losses.policy.config.DpoConfig": "dpo",
    "harness.losses.policy.config.SftConfig": "sft",
    "harness.models.config.VitConfig": "vit",
}


def register(name: str) -> Callable[[type[T]], type[T]]:
    """Let `_target_: name` select the decorated config class. Runs record the name, so it must never change."""

    def decorate(schema: type[T]) -> type[T]:
        if BUILTIN_TARGETS.setdefault(name, schema) is not schema:
            raise ValueError(f"{schema} and {BUILTIN_TARGETS[name]} are both registered as {name!r}. Rename one.")
        return schema

    return decorate


def builtin_targets(base: type[T]) -> dict[str, type[T]]:
    return {name: schema for name, schema in BUILTIN_TARGETS.items() if issubclass(schema, base)}


def with_short_names(node: Any) -> Any:
    """A copy of a config in which each of `OLD_PATHS` is replaced by its name."""
    if not isinstance(node, dict):
        return node
    return {
        key: OLD_PATHS.get(str(value), value) if key == TARGET else with_short_names(value)
        for key, value in node.items()
    }


def find_target(base: type[Any], name: str, key: str) -> Any:
    """The class or function that `key=name` selects, for a section whose built-in parts subclass `base`."""
    if name in (builtins := builtin_targets(base)):
        return builtins[name]
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        cause = f"cannot be imported ({error}). Write it"
        if builtins and not module:
            cause = f"is not built in. Did you mean {nearest(name, builtins)}? Write your own"
        raise UserError(
            f"{key}={name} {cause} as module.Class, with the module in the working directory, in or beside the "
            "--config-dir, or on PYTHONPATH."
        ) from error


@dataclass(frozen=True)
class PluginCall:
    target: Callable[..., Any]
    arguments: Mapping[str, Any]  # from the config
    key: str  # of its `_target_`


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """Mixed into a subclass of a section's config class, which then wraps any `_target_` that is not a config class."""

    call: PluginCall

    provides: ClassVar[tuple[str, ...]] = ()  # arguments that come from the harness, and not from the config

    @classmethod
    def wraps(cls, target: Callable[..., Any]) -> bool:
        """Of the classes that do, the most derived is chosen."""
        return True

    @classmethod
    def provided(cls, target: Callable[..., Any], config_keys: Mapping[str, Any]) -> list[str]:
        """The parameters of `target` that the harness fills."""
        return [name for name in inspect.signature(target).parameters if name in cls.provides]

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """For the config class's own fields, which a user's config file need not repeat."""
        return {}

    def invoke(self, **available: Any) -> Any:
        target, arguments = self.call.target, self.call.arguments
        return target(**arguments, **{name: available[name] for name in self.provided(target, arguments)})

    def instantiate(self, expected: type[T], **available: Any) -> T:
        if not isinstance(result := self.invoke(**available), expected):
            raise UserError(
                f"{self.call.key} gave a {type(result).__name__}. "
                f"It must give a {expected.__module__}.{expected.__name__}."
            )
        return result
