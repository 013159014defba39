"""Some layers return a tuple: the hidden states, and perhaps things that the model hands to the next layer."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Returned:
    """A placeholder for item `place` of the tuple that layer `depth` returns."""

    depth: int
    place: int


def result_length(layer: nn.Module) -> int | None:
    """Return the length of the tuple that the layer's `forward` returns, or None if it does not return a tuple.

    A layer's stand-in needs the length before any layer has run, and type annotations are often out of date. So the
    length is read from the last `return` in the source code, and later checked against each real result.
    """
    return _returned_by(type(layer).forward)


@functools.cache
def _returned_by(forward: Callable[..., Any]) -> int | None:
    try:
        source = inspect.getsource(forward)
    except OSError:  # no source is available, as for a class defined in the REPL
        return None
    holder: Any = ast.parse("class Layer:\n" + textwrap.indent(source, " ")).body[0]
    last = holder.body[0].body[-1]
    return len(last.value.elts) if isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple) else None


def stand_in_result(layer: nn.Module, depth: int, hidden: Tensor) -> Any:
    length = result_length(layer)
    return hidden if length is None else (hidden, *(Returned(depth, place) for place in range(1, length)))
