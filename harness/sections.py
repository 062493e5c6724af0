"""Which keys a section of the config takes, given its `_target_`."""

import dataclasses
import importlib
import inspect
import types
from collections.abc import Container, Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from harness.errors import UserError
from harness.plugins import Call, Plugin

TARGET = "_target_"


@dataclasses.dataclass(frozen=True)
class Section:
    """The keys that a section takes: a schema's fields, and the parameters of a target that is no schema."""

    schema: Any
    target: Any
    hints: dict[str, Any]
    required: list[str]
    takes_any_key: bool = False

    @classmethod
    def chosen(cls, schema: Any, node: Mapping[str, Any], prefix: str) -> "Section":
        target = _imported(str(node[TARGET]), prefix) if TARGET in node else None
        if isinstance(target, type) and issubclass(target, schema):
            return cls._of_schema(target)
        if target is None and not issubclass(schema, Plugin):
            return cls._of_schema(schema)
        if target is None:
            raise UserError(f"{prefix}{TARGET} is missing from the config. Set +{prefix}{TARGET}=module.Class.")
        plugin = next((each for each in [schema, *Plugin.__subclasses__()] if _stands_for(each, schema)), None)
        if plugin is None or not callable(target):
            expected = "a class or a function" if plugin else f"a subclass of {schema.__module__}.{schema.__name__}"
            raise UserError(f"{prefix}{TARGET}={node[TARGET]} must be {expected}.")
        return cls._of_schema(plugin)._with_signature(target)

    @classmethod
    def _of_schema(cls, schema: Any) -> "Section":
        hints = get_type_hints(schema, include_extras=True)
        fields = [field for field in dataclasses.fields(schema) if hints[field.name] is not Call]
        required = [field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING]
        return cls(schema, None, {field.name: hints[field.name] for field in fields}, required)

    def _with_signature(self, target: Any) -> "Section":
        parameters = inspect.signature(target).parameters.values()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        named = [each for each in named if each.name not in self.schema.offers]
        namespace = vars(inspect.getmodule(target))
        return Section(
            self.schema,
            target,
            hints={each.name: _checkable(each.annotation, namespace) for each in named} | self.hints,
            required=[*self.required, *(each.name for each in named if each.default is each.empty)],
            # nn.Module's own constructor has **kwargs, and takes none.
            takes_any_key=any(each.kind is each.VAR_KEYWORD for each in parameters) and not _inherits_init(target),
        )

    def build(self, values: dict[str, Any], prefix: str) -> Any:
        if self.target is None:
            return self.schema(**values)
        ours, theirs = self._of_schema(self.schema).hints, inspect.signature(self.target).parameters
        keys = {name: value for name, value in values.items() if name not in ours or name in theirs}
        call = Call(self.target, keys, prefix + TARGET)
        return self.schema(call=call, **{name: value for name, value in values.items() if name in ours})


def _stands_for(candidate: type, schema: type) -> bool:
    return issubclass(candidate, Plugin) and issubclass(candidate, schema)


def _imported(path: str, prefix: str) -> Any:
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{prefix}{TARGET}={path} cannot be imported ({error}). Write it as module.Class, with the module in "
            "the working directory, in or beside the --config-dir, or on PYTHONPATH."
        ) from error


def _inherits_init(target: Any) -> bool:
    return isinstance(target, type) and target.__init__.__module__.startswith("torch.")  # type: ignore[misc]


def _checkable(hint: Any, namespace: dict[str, Any]) -> Any:
    """A user's annotation if the parser can check it, else `Any`."""
    if isinstance(hint, str):
        try:
            hint = get_type_hints(types.SimpleNamespace(__annotations__={"_": hint}), namespace, None, True)["_"]
        except NameError:  # imported for type checkers only
            return Any
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        inner = [argument for argument in arguments if argument is not types.NoneType]
        return hint if len(inner) == 1 and _checkable(inner[0], namespace) is not Any else Any
    if origin is list:
        return hint if arguments and _checkable(arguments[0], namespace) is not Any else list[Any]
    if origin is Annotated:
        return (
            hint
            if isinstance(arguments[1], Container) and not isinstance(arguments[1], str)
            else _checkable(arguments[0], namespace)
        )
    is_choice = origin is Literal and all(isinstance(argument, str) for argument in arguments)
    return hint if is_choice or hint in (bool, int, float, str) or dataclasses.is_dataclass(hint) else Any
