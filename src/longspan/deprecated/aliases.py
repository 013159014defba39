"""Old module paths, names and keywords lead to today's, with a `DeprecationWarning`."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from longspan.deprecated.table import MOVED_MODULES, OLD_WORDS, RENAMED

_ROOT = "longspan."


class OldNameWarning(DeprecationWarning):
    """A class of its own, so that a program or a test can make just these into errors."""


def warn_deprecated(old: str, new: str, stacklevel: int = 3) -> None:
    """By default it points at whoever called the function that calls this."""
    warnings.warn(f"{old} is deprecated. Use {new}.", OldNameWarning, stacklevel=stacklevel)


def keep_old_names(module_name: str) -> None:
    """The last line of a module whose names, or whose classes' and functions' words, have changed."""
    names = vars(sys.modules[module_name])
    for name, value in list(names.items()):
        if name.startswith("_") or getattr(value, "__module__", None) != module_name:
            continue
        if isinstance(value, type):
            _keep_old_members(value)
        elif isinstance(value, FunctionType):
            names[name] = _taking_old_keywords(value)
    names["__getattr__"] = functools.partial(_old_name, module_name.removeprefix(_ROOT))


class MovedModuleFinder:
    """The last on `sys.meta_path`, so it is asked only for modules that have no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED_MODULES:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _MovedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        warn_deprecated(module.__name__, _successor(module.__name__.removeprefix(_ROOT)).__name__)


class _MovedModule(ModuleType):
    """Reads and writes the module that it has become, so that a patch through the old path still has its effect."""

    def __getattr__(self, name: str) -> Any:
        path = self.__name__.removeprefix(_ROOT)
        if name == "__all__":
            return [x for x in (*vars(_successor(path)), *RENAMED.get(path, ())) if not x.startswith("_")]
        return _old_name(path, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        else:
            setattr(_successor(self.__name__.removeprefix(_ROOT)), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_successor(self.__name__.removeprefix(_ROOT)), name)


def _successor(path: str) -> ModuleType:
    return import_module(_ROOT + MOVED_MODULES.get(path, path))


def _old_name(path: str, name: str) -> Any:
    if new := RENAMED.get(path, {}).get(name):
        new_path, _, new_name = new.rpartition(".")
        module = import_module(_ROOT + new_path) if new_path else _successor(path)
        successor = _successor(path) if new_path == "deprecated.adapters" else None
        warn_deprecated(f"{_ROOT}{path}.{name}", successor.__name__ if successor else f"{module.__name__}.{new_name}")
        return getattr(module, new_name)
    if path in MOVED_MODULES and not name.startswith("__") and name in vars(_successor(path)):
        warn_deprecated(f"{_ROOT}{path}.{name}", f"{_successor(path).__name__}.{name}")
        return vars(_successor(path))[name]
    raise AttributeError(f"module '{_ROOT}{path}' has no attribute {name!r}")


def _keep_old_members(kind: type) -> None:
    members = {*vars(kind), *inspect.get_annotations(kind)}
    for name, value in list(vars(kind).items()):
        if name == "__new__":  # a named tuple's
            setattr(kind, name, staticmethod(_taking_old_keywords(kind.__new__)))
        elif isinstance(value, FunctionType) and (name == "__init__" or not name.startswith("_")):
            setattr(kind, name, _taking_old_keywords(value))
        if name == "__init__":
            members.update(inspect.signature(value).parameters)
    for new in sorted(members & OLD_WORDS.keys()):
        if not hasattr(kind, OLD_WORDS[new]):
            setattr(kind, OLD_WORDS[new], _old_attribute(kind, new))


def _old_attribute(kind: type, new: str) -> property:
    old_name, new_name = f"{kind.__name__}.{OLD_WORDS[new]}", f"{kind.__name__}.{new}"

    def read(owner: object) -> Any:
        warn_deprecated(old_name, new_name)
        return getattr(owner, new)

    def write(owner: object, value: Any) -> None:
        warn_deprecated(old_name, new_name)
        setattr(owner, new, value)

    return property(read, write)


def _taking_old_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters
    new_words = {OLD_WORDS[new]: new for new in reversed(parameters) if new in OLD_WORDS}
    if not new_words:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for old in new_words.keys() & kwargs.keys():
            warn_deprecated(f"The keyword {old}", new_words[old])
            kwargs[new_words[old]] = kwargs.pop(old)
        return function(*args, **kwargs)

    vars(call)["old_keywords"] = new_words
    return call
