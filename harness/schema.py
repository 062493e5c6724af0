"""Turns a composed config into frozen dataclasses, refusing unknown keys, wrong types and bad ranges.

Hydra's structured configs cannot do this job: they know neither ranges nor `Literal`, and they accept any
key that is written with `+`. A dataclass checks combinations of its own fields in `__post_init__`.
"""

import dataclasses
import importlib
import json
import math
import types
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from harness.errors import UserError, nearest

T = TypeVar("T")
TARGET = "_target_"


@dataclasses.dataclass(frozen=True)
class Range:
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def __contains__(self, value: float) -> bool:
        return (
            (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        bounds = dataclasses.asdict(self).items()
        return " and ".join(f"{name.replace('_', ' ')} {bound}" for name, bound in bounds if bound is not None)


Count = Annotated[int, Range(at_least=0)]
PositiveInt = Annotated[int, Range(at_least=1)]
NonNegative = Annotated[float, Range(at_least=0)]
Positive = Annotated[float, Range(above=0)]
Fraction = Annotated[float, Range(at_least=0, below=1)]
Share = Annotated[float, Range(at_least=0, at_most=1)]

_SCALARS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


def parse(schema: type[T], node: Mapping[str, Any]) -> T:
    """Build `schema` from plain containers. A section with `_target_` names its own subclass of the schema."""
    return _Parser(known_keys=list(_keys(schema, node))).section(schema, node, "")


def _keys(schema: Any, node: Any, prefix: str = "") -> Iterator[str]:
    """Every valid dotted key, given the `_target_`s that `node` chooses."""
    if not (dataclasses.is_dataclass(schema) and isinstance(node, Mapping)):
        return
    for name, hint in _fields(_chosen_class(schema, node, prefix)).items():
        yield prefix + name
        yield from _keys(hint, node.get(name), f"{prefix}{name}.")


def _fields(schema: type) -> dict[str, Any]:
    hints = get_type_hints(schema, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(schema)}


def _chosen_class(schema: Any, node: Mapping[str, Any], prefix: str) -> Any:
    if TARGET not in node:
        return schema
    path = str(node[TARGET])
    module, _, name = path.rpartition(".")
    try:
        target = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{prefix}{TARGET}={path} cannot be imported ({error}). Write it as module.Class, "
            "with the module's folder on PYTHONPATH."
        ) from error
    if not (isinstance(target, type) and issubclass(target, schema)):
        raise UserError(f"{prefix}{TARGET}={path} must be a subclass of {schema.__module__}.{schema.__name__}.")
    return target


@dataclasses.dataclass
class _Parser:
    known_keys: list[str]

    def section(self, schema: type[T], node: Mapping[str, Any], prefix: str) -> T:
        chosen = _chosen_class(schema, node, prefix)
        hints = _fields(chosen)
        given = {name: value for name, value in node.items() if name != TARGET}
        for name, value in given.items():
            if name not in hints:
                raise self._unknown(f"{prefix}{name}", value)
        for field in dataclasses.fields(chosen):
            required = field.default is field.default_factory is dataclasses.MISSING
            if required and field.name not in given:
                raise UserError(f"{prefix}{field.name} is missing from the config. Set +{prefix}{field.name}=...")
        return chosen(**{name: self.value(hints[name], value, prefix + name) for name, value in given.items()})

    def value(self, hint: Any, value: Any, key: str) -> Any:
        origin, arguments = get_origin(hint), get_args(hint)
        if hint is Any:
            return value
        if origin in (Union, types.UnionType):
            (inner,) = (argument for argument in arguments if argument is not types.NoneType)
            return None if value is None else self.value(inner, value, key)
        if origin is Annotated:
            number = self.value(arguments[0], value, key)
            if number not in arguments[1]:
                raise _wrong(key, value, str(arguments[1]))
            return number
        if origin is Literal:
            if value not in arguments:
                cure = f"Did you mean {key}={nearest(str(value), arguments)}?"
                raise _wrong(key, value, f"one of {', '.join(arguments)}", cure)
            return value
        if origin is list:
            if not isinstance(value, list):
                raise _wrong(key, value, "a list", f"Write '{key}=[a,b]'.")
            return [self.value(arguments[0], item, f"{key}[{place}]") for place, item in enumerate(value)]
        if origin is dict or dataclasses.is_dataclass(hint):
            if not isinstance(value, Mapping):
                children = [known for known in self.known_keys if known.startswith(f"{key}.")]
                raise _wrong(key, value, "a section of keys", f"Set one, such as {[*children, f'+{key}.NAME'][0]}.")
            if origin is dict:
                return {name: self.value(arguments[1], item, f"{key}.{name}") for name, item in value.items()}
            return self.section(hint, value, f"{key}.")
        return _scalar(hint, value, key)

    def _unknown(self, key: str, value: Any) -> UserError:
        while isinstance(value, Mapping) and value:  # +optm.lr=1 arrives as the section optm
            name, value = next(iter(value.items()))
            key = f"{key}.{name}"
        # A right name in the wrong section (train.lr) is a likelier slip than a look-alike.
        namesakes = [known for known in self.known_keys if known.split(".")[-1] == key.split(".")[-1]]
        return UserError(f"{key} is not a config key. Did you mean {nearest(key, namesakes or self.known_keys)}?")


def _scalar(kind: type, value: Any, key: str) -> Any:
    if kind is str and type(value) is int:  # a folder or project called 2024
        return str(value)
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():  # train.steps=1e4
        return int(value)
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise _wrong(key, value, _SCALARS[kind], f"Quote it: \"{key}='...'\"." if kind is str and value else "")
    return value


def _wrong(key: str, value: Any, expected: str, cure: str = "") -> UserError:
    shown = value if isinstance(value, str) else json.dumps(value, default=str)
    return UserError(f"{key}={shown} is not valid: it must be {expected}. {cure}".rstrip())
