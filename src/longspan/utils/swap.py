"""Temporary patches that last for one `with` block. The engine patches a model's modules only in this way."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any


@contextmanager
def swapped_item(mapping: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    had, old = key in mapping, mapping.get(key)
    mapping[key] = value
    try:
        yield
    finally:
        if had:
            mapping[key] = old
        else:
            del mapping[key]


def swapped(owner: object, name: str, value: Any) -> AbstractContextManager[None]:
    """Override an attribute of `owner` for a `with` block. A submodule or parameter of that name stays registered."""
    return swapped_item(vars(owner), name, value)


def with_globals(function: Any, names: Mapping[str, Any]) -> FunctionType:
    """A copy of `function` that sees `names` in place of those globals. The function's module is not changed."""
    scope = function.__globals__ | dict(names)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
