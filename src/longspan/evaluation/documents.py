"""Finds the rows that are about one document. A model does well or badly on them together, so they count for less."""

from collections.abc import Hashable, Iterable

import numpy as np
from xxhash import xxh3_64_digest

from longspan.batch.prefix_tree import Tokens, common_length
from longspan.dataset.sharing.groups import beginning_hashes, connected


def document_numbers(rows: Iterable[tuple[Hashable, Tokens]]) -> list[int]:
    """Return a document number for each row, given its record and its prompt. It holds one prompt at a time.

    Rows have the same document if they come from one record, or if their prompts are equal or have a long beginning
    or end in common. What all prompts have in common, such as a system prompt, does not count.
    """
    common: dict[int, Tokens] = {}  # by direction: 1 for the beginning, and -1 for the end
    records: dict[Hashable, int] = {}  # numbers the records, and the whole prompts' hashes
    keys, count = [], 0  # (row, key, the direction and length of the tokens that the key stands for)
    for count, (record, ids) in enumerate(rows, 1):
        keys += [
            (count - 1, records.setdefault(key, len(records)), 0, 0) for key in (record, xxh3_64_digest(ids.tobytes()))
        ]
        for direction in (1, -1):
            tokens = ids[::direction]
            common[direction] = tokens[: common_length(common.get(direction, tokens), tokens)]
            keys += [(count - 1, key, direction, length) for length, key in beginning_hashes(tokens)]
    telling = [(row, key) for row, key, direction, length in keys if not direction or length > len(common[direction])]
    return connected(count, *np.array(telling, np.int64).reshape(-1, 2).T).tolist()
