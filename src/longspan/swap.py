"""Changes to one object that last for one `with` block. The engine makes no other change to a model's parts."""

from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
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
    """Shadow an attribute. A module's registered children and parameters stay registered meanwhile."""
    return swapped_item(vars(owner), name, value)
