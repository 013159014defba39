"""Checks huge texts before they are tokenised, because a tokenizer that runs out of memory kills the process."""

from collections.abc import Iterator

import psutil
import torch
from transformers import PreTrainedTokenizerBase

from longspan.batch.row import BadRow
from longspan.utils.devices import free_memory, process_limit
from longspan.utils.text import sized

ALWAYS_TOKENISED = 2**19  # a text of up to this many characters is not checked
_PIECE = 2**13  # the check tokenises this many characters at a time
_SEAM_TOKENS = 16  # the most tokens that cutting a text in two can add; real tokenizers add one or two
_BYTES_PER_BYTE, _BYTES_PER_TOKEN = 100, 200  # a tokenizer's peak RAM, per byte and per token of the text


class FarOver(Exception):
    """The first part of a text already has more tokens than the limit, so the rest was not tokenised."""

    def __init__(self, estimate: int) -> None:
        self.estimate = estimate


class NoRoom(BadRow):
    """A text is too large to tokenise in the free RAM.

    `--strict false` never skips such a row, or the data would depend on the machine.
    """


def check_size(tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None) -> None:
    """Raise `FarOver` if the text has far more than `limit` tokens, or `NoRoom` if RAM is too small to tokenise it.

    Only the start of the text is tokenised, so the time taken depends on `limit` and not on the text's length.
    """
    if len(text) <= ALWAYS_TOKENISED:
        return
    tokens = characters = at_least = 0
    for size, count in _counts(tokenizer, text):
        tokens, characters, at_least = tokens + count, characters + size, at_least + count - _SEAM_TOKENS
        estimate = round(tokens * len(text) / characters)
        if limit and at_least > limit:
            raise FarOver(estimate)
        if characters >= 8 * _PIECE and (not limit or estimate < limit / 2):  # enough to estimate the RAM
            break
    size = len(text) if text.isascii() else len(text.encode())
    if (needed := _BYTES_PER_BYTE * size + _BYTES_PER_TOKEN * estimate) > (free := _free_memory()):
        raise NoRoom(
            f"has about {estimate:,} tokens. Tokenising it takes an estimated {sized(needed)} of memory, and "
            f"{sized(free)} is free. Divide it, or leave it out"
        )


def over_length_advice(length: int, is_estimate: bool, place: str, can_delete: bool) -> str:
    """Return the end of the error about rows over `max_length`: where the longest is, and the remedies."""
    if is_estimate:
        found = f"has about {length:,} tokens. Raise --max_length"
    else:
        found = f"has {length} tokens. Set --max_length {length}"
    delete = ", drop such rows with --truncation_strategy delete" if can_delete else ""
    return (
        f"the longest, {place}, {found}{delete}, "
        "or shorten them with --truncation_strategy left, right, middle or split."
    )


def _counts(tokenizer: PreTrainedTokenizerBase, text: str) -> Iterator[tuple[int, int]]:
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE]
        yield len(piece), len(tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"])


def _free_memory() -> int:
    address_space = process_limit("RLIMIT_AS") - psutil.Process().memory_info().vms
    return max(0, min(free_memory(torch.device("cpu")), address_space))
