"""Finds the rows of a data set that share a long prefix, in one pass that holds one row at a time.

Each row's prefix is hashed at a few fixed lengths (64, 76, 91, ... tokens). Rows with an equal hash form a group. A
prefix that every row has, such as a system prompt, is ignored, since it would put all rows in one group.
"""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from longspan.batch.prefix_tree import Tokens, common_length
from longspan.batch.row import Row

Numbers = NDArray[np.int64]

LONG = 64  # the shortest prefix that counts, in tokens
# A prefix must be this share of its row. There are four lengths per doubling, so a prefix of half the row is always
# found.
_LEAST_SHARE = 0.4
_LENGTHS = np.unique(np.round(LONG * 2 ** np.arange(0, 26, 0.25)).astype(np.int64))


def prefix_groups(rows: Sequence[Row], lengths: Numbers) -> Numbers:
    """Return a group number for each row. Groups are numbered from 0, in the order of their first rows."""
    owners, hashes, depths = array("q"), array("q"), array("q")
    common: Tokens | None = None
    for number in np.flatnonzero(lengths >= LONG).tolist():
        ids = max(rows[number].documents(), key=len).keys
        common = ids if common is None else common[: common_length(common, ids)]
        for depth, digest in beginning_hashes(ids):
            owners.append(number)
            hashes.append(digest)
            depths.append(depth)
    tells = np.array(depths) > (0 if common is None else len(common))
    return connected(len(lengths), np.array(owners)[tells], np.array(hashes)[tells])


def connected(count: int, rows: Numbers, keys: Numbers) -> Numbers:
    """Return a group number for each of `count` rows, such that rows with a key in common are in the same group.

    Row `rows[i]` has the key `keys[i]`. A row may have several keys, so the groups are connected components.
    """
    firsts, keys = np.arange(count), np.unique(keys, return_inverse=True)[1]
    while True:
        of_key, before = np.full(len(keys), count), firsts.copy()
        np.minimum.at(of_key, keys, firsts[rows])
        np.minimum.at(firsts, before[rows], of_key[keys])
        while (firsts[firsts] != firsts).any():
            firsts = firsts[firsts]
        if (firsts == before).all():
            return np.unique(firsts, return_inverse=True)[1]


def beginning_hashes(ids: Tokens) -> Iterator[tuple[int, int]]:
    """Yield the length and hash of each prefix of `ids` that is long enough to count."""
    digest, done = hashlib.sha256(), 0
    for depth in _LENGTHS[slice(*_LENGTHS.searchsorted([int(_LEAST_SHARE * len(ids)), len(ids) + 1]))].tolist():
        digest.update(ids[done:depth].tobytes())
        yield (done := depth), int.from_bytes(digest.digest()[:8], "little", signed=True)
