"""Validates a composed config with pydantic, and words its errors in terms of overrides.

Config classes are plain frozen dataclasses, since users subclass them. Each checks combinations of its own fields in
`__post_init__`. Hydra's structured configs would not do: they have neither ranges nor `Literal`, and accept any key
that is written with `+`.
"""

import dataclasses
import inspect
import operator
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from functools import cache, partial, reduce
from types import NoneType, SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NotRequired,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import AllowInfNan, BeforeValidator, PlainValidator, Strict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from harness.config.fields import Paths
from harness.config.record import as_setting
from harness.config.targets import TARGET, Plugin, PluginCall, find_target
from harness.errors import UserError, nearest

T = TypeVar("T")

# Strict, so that `true` is no number. But train.steps=1e4 is an int, and wandb.project=2024 is text.
_SCALARS: dict[type, list[Any]] = {
    bool: [Strict()],
    int: [Strict(), BeforeValidator(lambda value: int(value) if type(value) is float and value % 1 == 0 else value)],
    float: [Strict(), AllowInfNan(False)],
    str: [Strict(), BeforeValidator(lambda value: str(value) if type(value) is int else value)],
}
_EXPECTED = {  # by pydantic's error type
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a finite number",
    "finite_number": "a finite number",
}
_TYPO_RATIO = 0.75
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def check(schema: type[T], node: Mapping[str, Any]) -> T:
    """Build `schema` from plain containers, or raise a `UserError` that names the key and the fix."""
    try:
        return _validate(schema, "", node)
    except _UnknownKeyError as unknown:
        key, known = str(unknown), list(_known_keys(schema, "", node))
    raise UserError(f"{key} is not a config key. {_advice(key, known)}")


def _advice(key: str, known: list[str]) -> str:
    """Suggests only a key that means the same, since a wrong guess is accepted and changes something else."""
    *sections, name = parts = key.split(".")

    def is_meant(other: str) -> bool:
        *other_sections, other_name = other_parts = other.split(".")
        if name == other_name and sections in ([], ["train"]):  # where users put what belongs nowhere else
            return sum(each.rpartition(".")[2] == name for each in known) == 1
        pairs = zip(parts[::-1], other_parts[::-1], strict=False)  # leading sections may have been left out
        fits = len(sections) == len(other_sections) or 0 < len(sections) < len(other_sections)
        return fits and all(_is_alike(*pair) for pair in pairs)

    meant = list(filter(is_meant, known))
    guess = f"Did you mean {nearest(key, meant)}? " if meant else ""
    prefixes = ["".join(f"{part}." for part in sections[:depth]) for depth in range(len(sections) + 1)]
    prefix = next(each for each in reversed(prefixes) if any(other.startswith(each) for other in known))
    if meant and (not prefix or prefix != prefixes[-1]):
        return guess.strip()
    names = dict.fromkeys(each.removeprefix(prefix).partition(".")[0] for each in known if each.startswith(prefix))
    return f"{guess}The keys {f'of {prefix[:-1]}' if prefix else 'at the top'} are {', '.join(names)}."


def _is_alike(typed: str, name: str) -> bool:
    """A typo of `name`, or a longer or shorter form of it, such as `optimizer` for `optim`."""
    is_prefix = min(len(typed), len(name)) >= 4 and (typed.startswith(name) or name.startswith(typed))
    return is_prefix or SequenceMatcher(None, typed.lower(), name).ratio() >= _TYPO_RATIO


class _UnknownKeyError(Exception):
    pass


class _Section(NamedTuple):
    """One mapping of the config, once its `_target_` is known."""

    schema: Any  # the dataclass to build
    target: Any = None  # a user's class or function, if `schema` is a `Plugin`
    provided: tuple[str, ...] = ()  # the target's parameters that are not config keys


def _validate(schema: Any, prefix: str, node: Any) -> Any:
    if not isinstance(node, Mapping) and hasattr(schema, "shorthand"):
        node = {schema.shorthand: node}
    if not isinstance(node, Mapping):
        example = f"+{prefix}NAME" if get_origin(schema) else next(_known_keys(schema, prefix, {}), f"+{prefix}NAME")
        raise _invalid(prefix[:-1], node, "a section of keys", f"Set one, such as {example}.")
    if get_origin(schema) is dict:
        kind = get_args(schema)[1]
        is_section = dataclasses.is_dataclass(kind)
        return {name: _validate(kind, f"{prefix}{name}.", item) if is_section else item for name, item in node.items()}

    section = _select(schema, prefix, node)
    own = _own_fields(section)
    defaults = section.schema.defaults() if section.target else {}
    given = {**{name: value for name, value in defaults.items() if name in own}, **node}
    given.pop(TARGET, None)
    try:
        values = _adapter(section, prefix).validate_python(given)
    except ValidationError as failure:
        first = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise _explain(first, section, prefix, given) from None
    if section.target is None:
        return section.schema(**values)
    parameters = inspect.signature(section.target).parameters
    arguments = {name: value for name, value in values.items() if name not in own or name in parameters}
    call = PluginCall(section.target, arguments, prefix + TARGET)
    return section.schema(call=call, **{name: value for name, value in values.items() if name in own})


def _select(schema: Any, prefix: str, node: Mapping[str, Any]) -> _Section:
    key = prefix + TARGET
    if TARGET not in node:
        if issubclass(schema, Plugin):
            raise UserError(f"{key} is missing from the config. Set +{key}=module.Class.")
        return _Section(schema)
    target = find_target(schema, str(node[TARGET]), key)
    if isinstance(target, type) and issubclass(target, schema):
        return _Section(target)
    plugins = [each for each in Plugin.__subclasses__() if issubclass(each, schema) and each.wraps(target)]
    plugin = max(plugins, key=lambda each: len(each.__mro__), default=None)
    if plugin is None or not callable(target):
        expected = "a class or a function" if plugin else f"a subclass of {schema.__module__}.{schema.__name__}"
        raise UserError(f"{key}={node[TARGET]} must be {expected}.")
    return _Section(plugin, target, tuple(plugin.provided(target, node)))


@cache
def _fields(section: _Section) -> dict[str, tuple[Any, bool]]:
    """Each key's annotation, and whether it is required."""
    fields = {}
    for each in inspect.signature(section.target).parameters.values() if section.target else ():
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) and each.name not in section.provided:
            fields[each.name] = _annotation_of(each, section.target), each.default is each.empty
    return fields | _own_fields(section)


@cache
def _own_fields(section: _Section) -> dict[str, tuple[Any, bool]]:
    """Those of the config class. One with a default is newer than users' code, so a target's parameter hides it."""
    hints, fields = get_type_hints(section.schema, include_extras=True), {}
    parameters = inspect.signature(section.target).parameters if section.target else ()
    for field in dataclasses.fields(section.schema):
        required = field.default is field.default_factory is dataclasses.MISSING
        if hints[field.name] is not PluginCall and (required or field.name not in parameters):
            fields[field.name] = hints[field.name], required
    return fields


def _annotation_of(parameter: inspect.Parameter, target: Any) -> Any:
    holder = SimpleNamespace(__annotations__={"_": parameter.annotation})
    try:
        hint = get_type_hints(holder, vars(inspect.getmodule(target)), include_extras=True)["_"]
    except NameError:  # imported for type checkers only
        return Any
    return Any if get_origin(hint) is dict else hint


@cache
def _adapter(section: _Section, prefix: str) -> TypeAdapter[Any]:
    keys: dict[str, Any] = {}
    for name, (hint, required) in _fields(section).items():
        kind = _pydantic_type(hint, f"{prefix}{name}.")
        keys[name] = kind if required else NotRequired[kind]
    extra: Any = "allow" if section.target and _takes_any_key(section.target) else "forbid"
    return TypeAdapter(with_config(extra=extra)(TypedDict("Section", keys)))  # type: ignore[operator]


def _takes_any_key(target: Any) -> bool:
    """nn.Module's own constructor has **kwargs, and accepts none."""
    inherited = isinstance(target, type) and getattr(target.__init__, "__module__", "").startswith("torch.")  # type: ignore[misc]
    return not inherited and any(
        each.kind is each.VAR_KEYWORD for each in inspect.signature(target).parameters.values()
    )


def _pydantic_type(hint: Any, prefix: str) -> Any:
    """Any value passes for an annotation that YAML cannot express, such as a tensor or a union."""
    if hint == Paths:
        return Annotated[Any, PlainValidator(partial(_paths, prefix[:-1]))]
    hint, *constraints = get_args(hint) if get_origin(hint) is Annotated else [hint]
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        return _pydantic_type(_without_none(hint), prefix) | None
    if origin is list and arguments:
        return Annotated[list[_pydantic_type(arguments[0], prefix)], Strict()]  # type: ignore[misc]
    if origin is dict or dataclasses.is_dataclass(hint):
        return Annotated[Any, PlainValidator(partial(_validate, hint, prefix))]
    if origin is Literal and all(isinstance(choice, str) for choice in arguments):
        return hint
    return Annotated[hint, *constraints, *_SCALARS[hint]] if hint in list(_SCALARS) else Any


def _paths(key: str, value: Any) -> Paths:
    paths = value if isinstance(value, list) else [value]
    if not (paths and all(type(path) in (str, int) for path in paths)):
        raise _invalid(key, value, "a path or a list of paths", f"Write {key}=FILE or '{key}=[A,B]'.")
    return list(map(str, value)) if isinstance(value, list) else str(value)


def _without_none(hint: Any) -> Any:
    return next(each for each in get_args(hint) if each is not NoneType)


def _known_keys(schema: Any, prefix: str, node: Any) -> Iterator[str]:
    """Every valid dotted key, given the `_target_`s that `node` selects."""
    if not isinstance(node, Mapping):
        return
    if get_origin(schema) in (Union, UnionType):
        schema = _without_none(schema)
    if get_origin(schema) is dict:
        for name, item in node.items():
            yield from _known_keys(get_args(schema)[1], f"{prefix}{name}.", item)
    elif dataclasses.is_dataclass(schema):
        for name, (hint, _) in _fields(_select(schema, prefix, node)).items():
            yield prefix + name
            yield from _known_keys(hint, f"{prefix}{name}.", node.get(name))


def _explain(error: Mapping[str, Any], section: _Section, prefix: str, given: Mapping[str, Any]) -> Exception:
    kind, (name, *indices) = error["type"], error["loc"]
    key = f"{prefix}{name}" + "".join(f"[{index}]" for index in indices)
    if kind == "missing":
        return UserError(f"{key} is missing from the config. Set +{key}=...")
    value: Any = reduce(operator.getitem, error["loc"], given)
    if name not in _fields(section):
        while isinstance(value, Mapping) and value:  # +optm.lr=1 arrives as the section optm
            name, value = next(iter(value.items()))
            key = f"{key}.{name}"
        return _UnknownKeyError(key)

    hint, _ = _fields(section)[name]
    while get_origin(hint) in (Union, UnionType, list):
        hint = _without_none(hint)
    if kind == "literal_error":
        choices = get_args(hint)
        return _invalid(
            key, value, f"one of {', '.join(choices)}", f"Did you mean {key}={nearest(str(value), choices)}?"
        )
    if kind == "list_type":
        return _invalid(key, value, "a list", f"Write '{key}=[a,b]'.")
    if kind == "string_type":
        return _invalid(key, value, "text", f"Quote it: \"{key}='...'\"." if value else "")
    bounds = [
        f"{words} {bound}"
        for constraint in get_args(hint)[1:]
        for attribute, words in _BOUNDS.items()
        if (bound := getattr(constraint, attribute, None)) is not None
    ]
    if expected := _EXPECTED.get(kind) or " and ".join(bounds):
        return _invalid(key, value, expected)
    return UserError(f"{key} is not valid: {error['msg']}.")


def _invalid(key: str, value: Any, expected: str, fix: str = "") -> UserError:
    return UserError(f"{key}={as_setting(value)} is not valid: it must be {expected}. {fix}".rstrip())
