"""The engine's input: the tokens of a call, as one stream in which a prefix that rows share appears only once.

`batch/prefix_tree.py` decides which tokens are shared. This file builds the stream from that decision.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longspan.batch.prefix_tree import Branch, Tokens, branches_of, computed
from longspan.batch.row import IGNORE, Row
from longspan.batch.visual import keys_of
from longspan.engine.tiled.stream import BalanceBatch, Sharing, Stream
from longspan.engine.vision.layout import VisualRow


class Document(NamedTuple):
    places: Tokens
    positions: Tokens
    targets: Tokens  # what each token predicts; the last token's target may be left out
    batch: int = 0  # documents with the same number share one load-balancing loss


class TokenBatch(NamedTuple):
    tokens: Tensor  # ids [tokens] or embeddings [tokens, hidden]
    stream: Stream  # its `places` index `tokens`
    visual_rows: Sequence[VisualRow] = ()  # one for each of the stream's rows, if any of them has images or videos

    @classmethod
    def from_rows(
        cls, rows: Sequence[Row], tree: Sequence[int] | None = None, targets: Sequence[Tokens] = ()
    ) -> "TokenBatch":
        """Build a batch in which each row is one document. Rows are never padded, because each may be very long.

        If `tree` is given, prefixes that rows share are computed once. `tree` has a number for each row, and rows with
        the same number share one load-balancing loss. By default a token's target is the next token's label.
        """
        positions, keys = np.arange(max(map(len, rows))), [row.keys for row in rows]
        targets = targets or [row.labels[1:] for row in rows]
        documents = [
            Document(row.ids, positions[: len(row)], own, batch)
            for row, own, batch in zip(rows, targets, tree or [0] * len(rows), strict=True)
        ]
        stream = _stream_of(documents, branches_of(keys) if tree else _apart(keys))
        has_visuals = any(row.visuals for row in rows)
        shown = [VisualRow(torch.tensor(x.ids, device="cpu"), x.visuals) for x in rows if has_visuals]
        return cls(stream.places, replace(stream, places=torch.arange(len(stream), device="cpu")), shown)

    def with_prefixes_shared(self, is_relative: bool = False) -> "TokenBatch":
        """Merge the shared prefixes of a batch that came from a padded tensor. Both ids and positions must match.

        With `is_relative`, positions count from each document's first token, so rows may differ in their left padding.
        """
        if self.tokens.is_floating_point() or len(self.stream.origins) == 1:
            return self
        if self.visual_rows:
            keys = np.concatenate([keys_of(row.ids.numpy(), row.visuals) for row in self.visual_rows])
        else:
            keys = self.tokens.cpu()[self.stream.places].long().numpy()
        return self._replace(stream=_shared(self.stream, keys, is_relative))

    def targets_of(self, rows: Sequence[Row]) -> Tensor:
        """The index in `stream.all_targets` of each trained label, row by row. `rows` must be this batch's rows."""
        tokens, targets = [], []
        for row, numbers in zip(rows, self.stream.numbers_of_rows(), strict=True):
            labels = torch.from_numpy(row.labels[1:])
            tokens.append(numbers[:-1][labels != IGNORE])
            targets.append(labels[labels != IGNORE])
        return self.stream.find_targets(torch.cat(tokens), torch.cat(targets))


def _shared(stream: Stream, keys: Tokens, is_relative: bool) -> Stream:
    parts = [slice(*edges) for edges in pairwise([*stream.origins, len(stream)])]
    positions = stream.positions.long().numpy()
    if is_relative:
        positions = np.concatenate([positions[part] - positions[part.start] for part in parts])
    keys = keys + positions * np.where(keys < 0, -(2**40), 2**32)  # a visual's key stays negative
    branches = branches_of([keys[part] for part in parts])
    if computed(branches) == len(stream):
        return stream
    places, targets = stream.places.numpy(), stream.targets.numpy()
    tree = _stream_of([Document(places[part], positions[part], targets[part]) for part in parts], branches)
    return replace(tree, last_position=stream.last_position, holed_length=stream.holed_length)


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
    """Return each token's first target, how many rows train that target, and the other targets (`Sharing.further`)."""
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
