"""The user's own scores, in the form of TRL's rewards: `f(prompts, completions, completion_ids, **columns)`."""

import asyncio
import copy
import inspect
import math
import reprlib
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from longspan.scores.metrics import BUILT_IN, Metric, Sample
from longspan.utils.errors import Failed, Refused, first_line
from longspan.utils.files import user_path
from longspan.utils.text import did_you_mean, some

Function = Callable[..., Any]

IN_PYTHON = "python:"  # a run's options name a function that was given in Python by this and its name
_ALWAYS = ("prompts", "completions", "completion_ids", "accepted_answers")


def find_metrics(given: Iterable[str | Function], columns: Collection[str]) -> dict[str, Metric]:
    """Return the scores by name. Each of `given` is a built-in name, "FILE.py:function" or a function.

    `columns` are the keys of all the data's records. A function gets each, with None for a record that lacks it.
    """
    metrics: dict[str, Metric] = {}
    modules: dict[Path, ModuleType] = {}
    for each in dict.fromkeys(given):
        if isinstance(each, str) and each in BUILT_IN:
            metrics[each] = BUILT_IN[each]
            continue
        name, function = _imported(each, modules) if isinstance(each, str) else (name_of(each), each)
        if name in metrics or name in BUILT_IN:
            raise Refused(f"Two scores are called {name}. Rename your function.")
        metrics[name] = _UserMetric(name, function, columns)
    return metrics


class _UserMetric:
    def __init__(self, name: str, function: Function, columns: Collection[str]) -> None:
        self._name, self._function, self._columns = name, function, [x for x in columns if x not in _ALWAYS]
        try:
            inspect.signature(function).bind(**dict.fromkeys([*_ALWAYS, *self._columns]))
        except TypeError as error:
            raise Refused(
                f"The function {name} cannot be called ({error}). Its arguments are {', '.join(_ALWAYS)} and the "
                f"data's columns: {some(self._columns, 20)}. Name only those, and end with **kwargs."
            ) from None

    def __call__(self, samples: Sequence[Sample]) -> list[float | None]:
        arguments = {column: [x.columns.get(column) for x in samples] for column in self._columns} | {
            "prompts": [x.prompt for x in samples],
            "completions": [
                x.completion if isinstance(x.prompt, str) else [{"role": "assistant", "content": x.completion}]
                for x in samples
            ],
            "completion_ids": [x.completion_ids for x in samples],
            "accepted_answers": [list(x.expected.answers) for x in samples],
        }
        try:
            values = self._function(**copy.deepcopy(arguments))  # a function may change its arguments
            if inspect.iscoroutine(values):
                with ThreadPoolExecutor(1) as pool:  # in a notebook, this thread has an event loop already
                    values = pool.submit(asyncio.run, values).result()
        except (Exception, SystemExit) as error:
            raise Failed(f"The function {self._name} raised {_described(error)}") from error
        values = values.tolist() if hasattr(values, "tolist") else values  # an array or a tensor
        if not (isinstance(values, list | tuple) and len(values) == len(samples) and all(map(_is_score, values))):
            raise Failed(
                f"The function {self._name} returned {reprlib.repr(values)}, and not a list that has a finite number "
                "or None for each reply"
            )
        return [None if value is None else float(value) for value in values]


def _is_score(value: Any) -> bool:
    return value is None or (hasattr(value, "__float__") and not getattr(value, "ndim", 0) and math.isfinite(value))


def name_of(function: Function) -> str:
    function = getattr(function, "func", function)  # a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def _imported(given: str, modules: dict[Path, ModuleType]) -> tuple[str, Function]:
    file, _, name = given.rpartition(":")
    if not file.endswith(".py"):
        remedy = did_you_mean(given.lower(), BUILT_IN) or f" Use {', '.join(BUILT_IN)} or FILE.py:function."
        raise Refused(f"There is no score called {given}.{remedy}")
    if not (path := user_path(file).resolve()).is_file():
        raise Refused(f"Cannot find {file}, the file of the function {name}. Check its path.")
    module = modules[path] = modules.get(path) or run_file(path)
    functions = [key for key, value in vars(module).items() if callable(value)]
    if name not in functions:
        raise Refused(f"{file} has no function {name}.{did_you_mean(name, functions) or ' Check its name.'}")
    return name, getattr(module, name)


def run_file(path: Path) -> ModuleType:
    """Import the file. Like a script, it may import the files beside it."""
    spec = spec_from_file_location(f"longspan_scores_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise Refused(f"Importing {path} raised {_described(error)}. Mend the file.") from error
    return module


def _described(error: BaseException) -> str:
    """The error, with the line of the user's code that it came from."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename != __file__ and x.filename[0] != "<"]
    place = f" ({frames[0].filename} line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {first_line(error)}{place}"
