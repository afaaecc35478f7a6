"""Builds dataclasses from stored JSON with the standard library alone, since ranks read it too."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _first_that_fits(kinds: tuple[Any, ...], value: Any) -> Any:
    if value is None and type(None) in kinds:
        return None
    *others, last = (kind for kind in kinds if kind is not type(None))
    for kind in others:
        try:
            return _convert(kind, value)
        except TypeError:
            continue
    return _convert(last, value)


def _expect(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is not of the expected type")
    return value


def _convert(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _first_that_fits(arguments, value)
    if origin is list:
        return [_convert(arguments[0], item) for item in _expect(list, value)]
    if origin is dict:
        return {key: _convert(arguments[1], item) for key, item in _expect(dict, value).items()}
    if kind is float:
        return math.nan if value is None else _expect(int | float, value)  # strict JSON holds NaN as null
    if kind in (int, str, bool):
        return _expect(kind, value)
    return from_json(kind, value) if dataclasses.is_dataclass(kind) else value  # type: ignore[arg-type]


def from_json(kind: type[T], stored: Any) -> T:
    """The dataclass that a JSON object holds. A missing field or a value of another type raises TypeError.

    Keys that the class lacks are left out, and fields with a default may be absent: a later release can add either.
    """
    hints, fields = _hints(kind), {}
    for name, value in _expect(dict, stored).items():
        try:
            if name in hints:
                fields[name] = _convert(hints[name], value)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
    return kind(**fields)
