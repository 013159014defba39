"""The rows of a preference record. A pair is kept as one row, so that nothing can part it."""

from collections.abc import Iterator

import numpy as np

from longspan.batch.prefix_tree import branches_of, common_length, computed
from longspan.batch.row import IGNORE, BadRow
from longspan.dataset.cache import Extras
from longspan.dataset.encode import Encoded, Encoder, Whole
from longspan.dataset.oversize import FarOver
from longspan.dataset.reading.layouts import Preference


def encode_preference(encoder: Encoder, example: Preference, as_pair: bool, notes: set[str]) -> Iterator[Encoded]:
    """Unless `as_pair`, each reply is a row with a verdict."""
    try:
        sides = {verdict: encoder.one_row(x, notes) for verdict, x in zip((1, -1), example, strict=True) if x}
    except FarOver as far_over:
        yield Encoded([], far_over.estimate, is_estimate=True)
        return
    for whole in sides.values():
        if not (whole.labels[1:] != IGNORE).any():
            raise BadRow("has a reply of which nothing is trained, so there is nothing to compare. Remove its mask")
    if len(sides) == 2 and np.array_equal(sides[1].ids, sides[-1].ids):
        raise BadRow("has the same tokens for its chosen and its rejected reply. Remove the row")
    if as_pair:
        yield _pair(encoder, sides[1], sides[-1])
    else:
        for verdict, whole in sides.items():
            yield encoder.within_limit(whole._replace(is_plain=False))._replace(extras=[Extras(verdict=verdict)])


def _pair(encoder: Encoder, chosen: Whole, rejected: Whole) -> Encoded:
    """Both lose the same tokens of their prompt: as many as the longer must."""
    common, longer = common_length(chosen.ids, rejected.ids), max(chosen, rejected, key=lambda x: len(x.ids))

    def in_common() -> list[range]:
        return [range(x.start, min(x.stop, common)) for x in longer.stretches() if x.start < common]

    kept = np.zeros(len(longer.ids), bool)
    kept[encoder.kept_of(longer._replace(stretches=in_common))] = True
    ids = [side.ids[kept[: len(side.ids)]] for side in (chosen, rejected)]
    labels = np.concatenate([side.labels[kept[: len(side.ids)]] for side in (chosen, rejected)])
    extras = Extras(chosen=len(ids[0]), shared=len(labels) - computed(branches_of(ids)))
    return Encoded([(np.concatenate(ids), labels)], len(longer.ids), extras=[extras], preamble=chosen.preamble)
