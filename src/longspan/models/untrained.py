"""Refuses to teach a frozen head a token that it cannot tell from others.

A base model often has its chat template's tokens, such as <|im_end|>, but has never been trained on them. Their rows in
the head are then nearly equal. No adapter on the layers can favour one of them, so the tuned model would never stop.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from longspan.batch.row import Row
from longspan.models.adapter_files import AdapterFiles
from longspan.models.as_trained import WeightsAsTrained, can_be_read
from longspan.models.blueprint import Blueprint
from longspan.options.prompting import PLAIN, Prompting
from longspan.utils.errors import Refused

_NEAR = 0.1  # rows are alike if their distance is under this share of the usual distance between rows
_FEWEST_ALIKE = 4
_ROWS_AT_ONCE = 2048


def check_learnable(blueprint: Blueprint, rows: Iterable[Row]) -> None:
    """Refuse if `rows` teach a stop token, or another token of the chat template, that is untrained in the head."""
    if blueprint.source.is_classifier:
        return
    source, options, head = blueprint.source, blueprint.options, blueprint.skeleton.get_output_embeddings()
    is_frozen = not any(x.requires_grad for x in head.parameters())
    if source.tokenizer is None or options.is_pretraining or not (is_frozen and can_be_read(source)):
        return
    weights = WeightsAsTrained(source.name, source, options, blueprint.placement.dtype)
    if options.adapters and AdapterFiles(options.adapters, weights.model).vocabulary():
        return  # the adapter has its own rows
    template, end = Prompting.of(source.tokenizer).template, source.tokenizer.eos_token_id
    written = [token for token, x in source.tokenizer.added_tokens_decoder.items() if x.content in str(template)]
    tokens = [x for x in dict.fromkeys([end, *source.stop_tokens, *written]) if x in range(source.text.vocab_size)]
    alike = count_alike(weights.head(), tokens)
    labels = (int(x) for row in rows for x in row.labels[np.isin(row.labels, list(alike))])
    if not alike or (taught := next(labels, None)) is None:
        return
    names = [name.rpartition(".")[2] for name in weights.ends()]
    plain = "" if end is None or end in alike or template == PLAIN else ", or use --chat_template plain"
    raise Refused(
        f"The replies have the token {source.tokenizer.decode([taught])}, which {source.name} was never trained on: "
        f"its row in the output head is nearly that of {alike[taught]:,} other tokens. With a frozen head the model "
        f"cannot learn to write it. Add --modules_to_save {' '.join(names)}{plain}, or start from an instruct model."
    )


def count_alike(head: Tensor, tokens: Sequence[int]) -> dict[int, int]:
    """For each of `tokens` that is untrained, the number of other tokens whose rows in `head` are nearly the same."""
    if not tokens:
        return {}
    own = head[list(tokens)].float()
    distances = torch.cat([torch.cdist(own, part.float()) for part in head.split(_ROWS_AT_ONCE)], 1)
    found = {}
    for token, row, distance in zip(tokens, own, distances, strict=True):
        near = (distance < _NEAR * distance.median()).index_fill_(0, torch.tensor(token), False)
        if len(others := head[near].float()) < _FEWEST_ALIKE:
            continue
        # A brief instruction tuning moves a row very little, but further than the untrained rows are from each other.
        centre = others.mean(0)
        if (row - centre).norm() <= 2 * (others - centre).norm(dim=1).median() + 1e-4 * distance.median():
            found[token] = len(others)
    return found
