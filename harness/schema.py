"""Turns a composed config into frozen dataclasses, refusing unknown keys, wrong types and bad ranges.

Hydra's structured configs cannot do this job: they know neither ranges nor `Literal`, and they accept any
key that is written with `+`. A dataclass checks combinations of its own fields in `__post_init__`.
"""

import dataclasses
import json
import math
import types
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from harness.errors import UserError, nearest
from harness.sections import TARGET, Section

T = TypeVar("T")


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
    """Build `schema` from plain containers. A section with `_target_` names a subclass of its schema, or a plugin."""
    return _Parser(known_keys=list(_keys(schema, node))).section(schema, node, "")


def _keys(schema: Any, node: Any, prefix: str = "") -> Iterator[str]:
    """Every valid dotted key, given the `_target_`s that `node` chooses."""
    if not isinstance(node, Mapping):
        return
    if get_origin(schema) is dict:
        for name, item in node.items():
            yield from _keys(get_args(schema)[1], item, f"{prefix}{name}.")
    elif dataclasses.is_dataclass(schema):
        for name, hint in Section.chosen(schema, node, prefix).hints.items():
            yield prefix + name
            yield from _keys(hint, node.get(name), f"{prefix}{name}.")


@dataclasses.dataclass
class _Parser:
    known_keys: list[str]

    def section(self, schema: type[T], node: Mapping[str, Any], prefix: str) -> T:
        section = Section.chosen(schema, node, prefix)
        given = {**(section.schema.defaults() if section.target else {}), **node}
        given.pop(TARGET, None)
        for name, value in given.items():
            if name not in section.hints and not section.takes_any_key:
                raise self._unknown(f"{prefix}{name}", value)
        for name in section.required:
            if name not in given:
                raise UserError(f"{prefix}{name} is missing from the config. Set +{prefix}{name}=...")
        values = {name: self.value(section.hints.get(name, Any), each, prefix + name) for name, each in given.items()}
        return section.build(values, prefix)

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
