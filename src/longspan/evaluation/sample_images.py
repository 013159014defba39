"""Opens `verify`'s random row with two random images, so that a vision tower is checked too."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from longspan.batch.row import IGNORE, BadRow, Row
from longspan.dataset.encode import Asked
from longspan.dataset.reading.messages import Conversation
from longspan.dataset.visuals.images import media_of
from longspan.dataset.visuals.media import Media
from longspan.engine.hf.vision import has_tower
from longspan.models.blueprint import Blueprint
from longspan.models.tower import check_reads
from longspan.objectives.base import encoder_for
from longspan.utils.errors import Refused
from longspan.utils.notices import notify

_SHAPES = (336, 224, 3), (112, 168, 3)


def image_prompt(blueprint: Blueprint, folder: Path) -> Asked:
    """Return a prompt of two images, which are saved in `folder`. It is empty if the model trains only on text."""
    options = blueprint.options
    if not has_tower(blueprint.skeleton) or options.objective.has_head:
        return Asked([])
    media: dict[str, Media] = {}
    for number, shape in enumerate(_SHAPES):
        pixels = np.random.RandomState(number).randint(256, size=shape, dtype=np.uint8)
        Image.fromarray(pixels).save(path := folder / f"{number}.png")
        media |= {each.tag: each for each in media_of(path)}
    encoder = encoder_for(blueprint.source, options.updated(max_pixels=2**17))
    try:
        asked = encoder.asked(Conversation([{"role": "user", "content": "".join(media)}], [], media=media))
        check_reads(blueprint.skeleton, options, asked.visuals)
    except (Refused, BadRow) as error:
        why = f"A row {error}." if isinstance(error, BadRow) else str(error)
        if not (options.freeze_vit and options.freeze_aligner):
            raise Refused(why) from error
        notify(f"Only text is checked. {why}")
        return Asked([])
    return asked


def after_prompt(prompt: Asked, row: Row) -> Row:
    """Put the prompt before each of the row's sequences."""
    if not prompt.visuals:
        return row
    documents = row.documents()
    ids = [np.append(prompt.ids, x.ids).astype(np.int32) for x in documents]
    labels = np.concatenate([np.append([IGNORE] * len(prompt.ids), x.labels) for x in documents])
    starts = np.cumsum([0, *map(len, ids[:-1])]).tolist()
    return replace(
        row,
        ids=np.concatenate(ids),
        labels=labels.astype(np.int32),
        positions=None if row.positions is None else np.concatenate([np.arange(len(x), dtype=np.int32) for x in ids]),
        mismatched=row.mismatched and after_prompt(prompt, row.mismatched),
        visuals=tuple(visual.shifted(start) for start in starts for visual in prompt.visuals),
    )
