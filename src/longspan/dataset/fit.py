"""Fits a tokenised example into `max_length`, by truncating it or by splitting it into several rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longspan.batch.visual import Visual
from longspan.dataset.cache import Extras
from longspan.dataset.truncate import CUTTING, kept_tokens, pieces
from longspan.dataset.visuals.placing import kept_visuals
from longspan.options.data import DataOptions

Ids = NDArray[np.int32]


class Encoded(NamedTuple):
    """An example as the cache stores it, after truncation or splitting."""

    rows: list[tuple[Ids, Ids]]  # ids and labels; several pairs only if the example was split
    length: int  # tokens before truncation
    is_estimate: bool = False  # true if it was too far over max_length to tokenise, so `length` is estimated
    extras: Sequence[Extras] = ()  # one for each of `rows`, or empty
    preamble: int = 0  # tokens of the system prompt and the tool schemas
    visuals: Sequence[Visual] = ()  # those of the one row; an example that has any is never split


class Whole(NamedTuple):
    """A tokenised example, before truncation."""

    ids: Ids
    labels: Ids
    stretches: Callable[[], list[range]]  # returns the ranges of tokens that truncation may remove
    is_boundary: Callable[[int], bool] = lambda _: True
    is_plain: bool = False
    weights: NDArray[np.float32] | None = None
    preamble: int = 0
    visuals: tuple[Visual, ...] = ()


def fitted(whole: Whole, options: DataOptions, bos_token_id: int | None) -> Encoded:
    ids, labels, weights = whole.ids, whole.labels, whole.weights
    limit, parts, length = options.max_length, list[Any](), len(ids)
    if limit and len(ids) > limit and options.truncation_strategy == "split" and whole.is_plain:
        # Each piece begins with BOS if the text does: a model that always saw one works badly without it.
        begun = int(limit > 2 and ids[0] == bos_token_id)
        rest = np.arange(begun, len(ids))
        parts += [np.append(np.arange(begun), rest[part]) for part in pieces(len(rest), limit - begun)]
        length = sum(map(len, parts))
    else:
        parts.append(kept_of(whole, options))
    extras = [] if weights is None else [Extras(weights[part]) for part in parts]
    rows, visuals = [(ids[part], labels[part]) for part in parts], kept_visuals(whole.visuals, parts[0])
    return Encoded(rows, length, extras=extras, preamble=whole.preamble, visuals=visuals)


def kept_of(whole: Whole, options: DataOptions) -> NDArray[np.bool_] | slice:
    """Return a mask or slice of the tokens that remain when the example is truncated to one row of `max_length`."""
    limit, strategy = options.max_length, options.truncation_strategy
    if not limit or len(whole.ids) <= limit or strategy in ("error", "delete"):
        return slice(None)
    # Splitting a conversation would separate a reply from its prompt, so there `split` cuts the middle of the prompt.
    side = strategy if strategy in CUTTING else "middle"
    return kept_tokens(len(whole.ids), limit, side, whole.stretches(), whole.is_boundary)
