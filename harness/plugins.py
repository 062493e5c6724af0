"""A user's own class or function as `_target_`, with its config keys checked against its signature."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from harness.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    target: Callable[..., Any]
    keys: Mapping[str, Any]
    key: str  # of its `_target_` in the config


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """Mixed into a subclass of a section's schema, which then stands for any `_target_` that is not a schema."""

    call: Call

    offers: ClassVar[tuple[str, ...]] = ()  # arguments that the harness gives to a target that names them

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """For the schema's own fields, which a user's config file need not repeat."""
        return {}

    def run(self, **offered: Any) -> Any:
        target = self.call.target
        wanted = {name: value for name, value in offered.items() if name in inspect.signature(target).parameters}
        return target(**self.call.keys, **wanted)

    def make(self, kind: type[T], **offered: Any) -> T:
        if not isinstance(made := self.run(**offered), kind):
            raise UserError(
                f"{self.call.key} gave a {type(made).__name__}. It must give a {kind.__module__}.{kind.__name__}."
            )
        return made
