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
    """Stands for a part of a layer's result."""

    depth: int
    place: int


def result_length(layer: nn.Module) -> int | None:
    """Of the tuple that a layer's `forward` ends by returning. None if it is no tuple.

    A stand-in needs this before any layer has run, and the annotations are often out of date. So it is read from the
    source, and compared with each real result.
    """
    return _returned_by(type(layer).forward)


@functools.cache
def _returned_by(forward: Callable[..., Any]) -> int | None:
    try:
        source = inspect.getsource(forward)
    except OSError:  # a class that was typed at a prompt
        return None
    holder: Any = ast.parse("class Layer:\n" + textwrap.indent(source, " ")).body[0]
    last = holder.body[0].body[-1]
    return len(last.value.elts) if isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple) else None


def stand_in_result(layer: nn.Module, depth: int, hidden: Tensor) -> Any:
    length = result_length(layer)
    return hidden if length is None else (hidden, *(Returned(depth, place) for place in range(1, length)))
