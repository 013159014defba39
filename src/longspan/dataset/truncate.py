"""Shortens a row to `max_length`. Only a prompt's text is cut, never a reply or the chat template's tokens."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from longspan.batch.row import BadRow
from longspan.dataset.templates.chat import ChatTemplate, Rendered
from longspan.dataset.tokens import TextTokens

CUTTING = ("left", "right", "middle")


def kept_tokens(
    length: int, limit: int, side: str, stretches: Sequence[range], is_boundary: Callable[[int], bool]
) -> NDArray[np.bool_]:
    """Return a mask of the tokens that remain when a row of `length` tokens is cut to `limit`.

    `stretches` are the ranges that may be cut. Tokens are removed at the given `side` of the longest ones, which end up
    equally long: to remove 80 tokens from ranges of 100, 60 and 10, they are cut to 40, 40 and 10. A cut is widened so
    that it never splits a character; `is_boundary` says whether a token starts one.
    """
    excess, kept = length - limit, np.ones(length, bool)
    sizes = np.array([len(stretch) for stretch in stretches], np.int64)
    if (spare := int(np.maximum(sizes - 1, 0).sum())) < excess:
        raise BadRow(
            f"has {length} tokens, of which {length - spare} are replies, questions and template tokens, which are "
            f"never cut. Set --max_length well above {length - spare}, or use --truncation_strategy delete"
        )
    low, high = 1, int(sizes.max())  # search for the greatest range length that removes enough tokens
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if np.maximum(sizes - middle, 0).sum() >= excess else (low, middle - 1)
    for stretch in sorted(stretches, key=len, reverse=True):
        if (count := min(len(stretch) - low, excess)) > 0:
            start = (
                stretch.start + {"left": 0, "middle": (len(stretch) - count) // 2, "right": len(stretch) - count}[side]
            )
            stop, excess = start + count, excess - count
            while start > stretch.start and not is_boundary(start):
                start -= 1
            while stop < stretch.stop and not is_boundary(stop):
                stop += 1
            kept[start:stop] = False
    return kept


def pieces(length: int, limit: int) -> list[slice]:
    """Split a row into consecutive pieces. The last gets at least two tokens, since a first token has no loss."""
    edges = [*range(0, length, limit), length]
    if edges[-1] - edges[-2] == 1 and limit > 2:
        edges[-2] -= 1
    return [slice(*each) for each in pairwise(edges)]


def runs(mask: NDArray[np.bool_]) -> list[range]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def prompt_ranges(template: ChatTemplate, rendered: Rendered, tokens: TextTokens) -> list[range]:
    """Return the token ranges that truncation may remove: the text of the messages that are not replies.

    The template's own tokens and the question that is asked about a document are not included.
    """
    conversation, text, unchanged = rendered.conversation, rendered.as_written, rendered.unchanged
    last = max((x for x, message in enumerate(conversation.messages) if message["role"] != "assistant"), default=0)
    found: list[range] = []
    for index, (start, stop) in template.find_contents(conversation, text).items():
        head, tail = conversation.question if index == last else (0, 0)
        content = text[start:stop]
        if head:
            start += head + len(content) - len(content.lstrip())
        if tail:
            stop -= tail + len(content) - len(content.rstrip())
        inside = tokens.within((start, stop))
        found.append(range(inside.start, inside.stop if stop <= unchanged else inside.start))
    return found
