"""A stream in which documents that begin alike have that beginning once. `longspan/prefix_tree.py` lays it out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longspan.batch.prefix_tree import Branch, Tokens, branches_of, computed
from longspan.batch.row import IGNORE
from longspan.engine.tiled.stream import BalanceBatch, Sharing, Stream


class Document(NamedTuple):
    places: Tokens
    positions: Tokens
    targets: Tokens  # the last token's may be left out
    batch: int = 0  # the documents of one batch have one balance loss


def with_prefixes_shared(stream: Stream, ids: Tensor) -> Stream:
    """`ids` is the flattened batch. Tokens are alike if their ids and their positions are."""
    parts = [slice(*edges) for edges in pairwise([*stream.origins, len(stream)])]
    if len(parts) == 1:
        return stream
    keys = (ids.cpu()[stream.places].long() + stream.positions.long() * 2**32).numpy()
    branches = branches_of([keys[part] for part in parts])
    if computed(branches) == len(stream):
        return stream
    places, positions, targets = stream.places.numpy(), stream.positions.numpy(), stream.targets.numpy()
    tree = _stream_of([Document(places[part], positions[part], targets[part]) for part in parts], branches)
    return replace(tree, last_position=stream.last_position, holed_length=stream.holed_length)


def tree_of_rows(
    ids: Sequence[Tokens], labels: Sequence[Tokens], batches: Sequence[int], shares: bool = True
) -> tuple[Tensor, Stream]:
    """The tokens and their stream, from rows that were never copied into one tensor: each may be a long document."""
    positions = np.arange(max(map(len, ids)))
    documents = [Document(x, positions[: len(x)], y[1:], z) for x, y, z in zip(ids, labels, batches, strict=True)]
    tree = _stream_of(documents, branches_of(ids) if shares else _apart(ids))
    return tree.places, replace(tree, places=torch.arange(len(tree), device="cpu"))


def _apart(rows: Sequence[Tokens]) -> list[Branch]:
    return [Branch(row, (), range(*x)) for row, x in enumerate(pairwise(accumulate(map(len, rows), initial=0)))]


def _stream_of(documents: Sequence[Document], branches: Sequence[Branch]) -> Stream:
    adding = [branch for branch in branches if branch.own]
    places = np.concatenate([documents[x.row].places[x.shared :] for x in adding], dtype=np.int64)
    positions = np.concatenate([documents[x.row].positions[x.shared :] for x in adding], dtype=np.int64)
    targets, counts, further = _targets(documents, branches)
    ancestors = {branch.own.start: branch.ancestors for branch in adding if branch.ancestors}
    batches, paths = _batches(documents, branches), [branch.path for branch in sorted(branches, key=lambda x: x.row)]
    return Stream(
        places=torch.from_numpy(places),
        positions=torch.from_numpy(positions),
        targets=torch.from_numpy(targets),
        origins=[branch.own.start for branch in adding],
        last_position=int(positions.max()),
        sharing=Sharing(ancestors, torch.from_numpy(counts), torch.from_numpy(further), batches, paths),
    )


def _targets(documents: Sequence[Document], branches: Sequence[Branch]) -> tuple[Tokens, Tokens, Tokens]:
    """Each token's first target, how many rows train that one, and the further targets as `Sharing` has them."""
    targets, counts = np.full(computed(branches), IGNORE, np.int64), np.zeros(computed(branches), np.int64)
    further: Counter[tuple[int, int]] = Counter()
    for branch in branches:
        left = documents[branch.row].targets
        for piece in branch.path:
            own, left = left[: len(piece)], left[len(piece) :]
            labelled = np.flatnonzero(own != IGNORE)
            tokens, wanted = labelled + piece.start, own[labelled]
            is_new = counts[tokens] == 0
            targets[tokens[is_new]] = wanted[is_new]
            agrees = targets[tokens] == wanted
            counts[tokens[agrees]] += 1
            further.update(zip(tokens[~agrees].tolist(), wanted[~agrees].tolist(), strict=True))
    return targets, counts, np.array([(*each, count) for each, count in further.items()], np.int64).reshape(-1, 3)


def _batches(documents: Sequence[Document], branches: Sequence[Branch]) -> list[BalanceBatch]:
    pieces: dict[int, list[range]] = {}
    labelled: Counter[int] = Counter()
    for branch in branches:
        document = documents[branch.row]
        pieces.setdefault(document.batch, []).extend(branch.path)
        labelled[document.batch] += int((document.targets != IGNORE).sum())
    total = labelled.total()
    return [BalanceBatch(labelled[x] / total if total else 1 / len(pieces), pieces[x]) for x in pieces]
