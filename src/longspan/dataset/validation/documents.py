"""Finds the rows that are about the same document. It compares tokens, since a chat does not name its document.

Each row gets several keys: a hash of its whole prompt, and hashes of long prefixes and suffixes of the prompt, because
a document may come before or after its question. Rows with a key in common are about the same document.
"""

from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longspan.batch.row import IGNORE
from longspan.dataset.rows import Numbers, Stored
from longspan.dataset.sharing.groups import LONG, beginning_hashes

# The kinds of key. PREAMBLE is a prefix that lies within the system prompt and the tool schemas.
WHOLE, BEGINNING, END, PREAMBLE = range(4)
_MANY = 32  # a system prompt that at most this many rows have may be a document
_NEARLY_ALL = 0.8  # a prefix or suffix that more than this share of the rows have is an instruction


class Keys(NamedTuple):
    rows: Numbers  # the row that has each key
    hashes: Numbers
    kinds: Numbers

    def where(self, mask: NDArray[np.bool_]) -> "Keys":
        return Keys(*(column[mask] for column in self))

    def telling(self, count: int) -> "Keys":
        """Drop the keys that too many of the `count` rows have. Those are common instructions and not documents."""
        _, numbers, sizes = np.unique(self.hashes, return_inverse=True, return_counts=True)
        sizes = sizes[numbers]
        is_common = (sizes > _MANY) & ((sizes > _NEARLY_ALL * count) | (self.kinds == PREAMBLE))
        return self.where(~is_common & (sizes < count))


def keys_of(rows: Stored, among: set[int] | None = None) -> Keys:
    """Return the rows' keys, or only those whose hash is in `among`. It reads one row at a time."""
    found = array("q")
    columns = (rows.lengths.tolist(), rows.column("preamble").tolist(), rows.column("prompt").tolist())
    for number, (length, preamble, whole, has_visuals) in enumerate(zip(*columns, rows.has_visuals, strict=True)):
        own = [(whole, WHOLE)]
        if length >= LONG or has_visuals:
            row = rows[number].documents()[0]
            own += [(hash(tuple(x.digest for x in row.visuals)), BEGINNING)] if row.visuals else []
            first_label = int((row.labels[1:] != IGNORE).argmax())
            prompt = row.keys[: first_label + 1] if first_label else row.keys
            own += [(x, PREAMBLE if depth <= preamble else BEGINNING) for depth, x in beginning_hashes(prompt)]
            own += [(x, END) for _, x in beginning_hashes(prompt[::-1])]
        for key, kind in own:
            if among is None or key in among:
                found.extend((number, key, kind))
    return Keys(*np.array(found, np.int64).reshape(-1, 3).T)
