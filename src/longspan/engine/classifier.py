"""Run a sequence classifier, such as a reward model, in tiles.

transformers reads a row's logits at its last token that is not the config's `pad_token_id`. So does this file, and only
that token goes through the head.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForSequenceClassificationLoss
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

from longspan.attention.kernel import sum_dtype
from longspan.batch.row import IGNORE, Row
from longspan.engine.arguments import read_batch, token_targets
from longspan.engine.engine import Engine
from longspan.engine.hf.structure import text_config
from longspan.engine.tiled.context import CallContext, Handoff
from longspan.engine.tiled.heads import Head, Output
from longspan.engine.tiled.stream import Stream, Tile
from longspan.engine.token_batch import TokenBatch
from longspan.utils.devices import upload
from longspan.utils.errors import Refused

_READ = 0  # the target that marks a token whose logits are wanted
# The stock classifier's result depends on none of these. TRL's RewardTrainer passes its `margin` column to the model.
_IDLE = ("num_items_in_batch", "output_router_logits", "margin")


class ClassLogits(Head):
    """A classifier's logits, [targets, classes], in the order of `Stream.all_targets`. Every rank gets them all."""

    needs_vocabulary = False

    def begin(self, context: CallContext, handoff: Handoff) -> None:
        super().begin(context, handoff)
        shape = context.target_count, context.model.config.num_labels
        self._found = torch.zeros(shape, dtype=sum_dtype(context.dtype), device=context.device)

    def read(self, projected: Tensor, tile: Tile, part: slice, gradient: Tensor | None) -> Tensor | None:
        numbers = upload(tile.target_numbers[part], self.context.device)
        if gradient is not None:
            return gradient[numbers].to(projected.dtype)
        self._found[numbers] = projected.to(self._found.dtype)
        return None

    def result(self, link: Tensor | None) -> Tensor:
        return self.context.parallelism.ranks.sum(self._found).clone()

    def output(self, value: Tensor, balance: Tensor | None) -> Output:
        return Output(value)


def logits_of_rows(
    rows: Sequence[Row], tree: Sequence[int] | None, pad: int | None, run: Callable[[TokenBatch, Head], Output]
) -> Tensor:
    """The logits of `rows`, [rows, classes]. `tree` is as for `TokenBatch.from_rows`, and `run` calls the engine."""
    lasts = [int(_last_tokens(torch.from_numpy(row.ids), pad)) for row in rows]
    targets = [np.append(np.full(last, IGNORE, np.int32), _READ) for last in lasts]
    batch = TokenBatch.from_rows(rows, tree, targets)
    tokens = torch.stack([numbers[last] for numbers, last in zip(batch.stream.numbers_of_rows(), lasts, strict=True)])
    return _at(run(batch, ClassLogits()).value, batch.stream, tokens)


def classify(engine: Engine, model: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    """Run a call of a prepared classifier, and return its logits and any loss in transformers' output format."""
    labels, ids = arguments.pop("labels", None), arguments.get("input_ids")
    arguments = {name: value for name, value in arguments.items() if name not in _IDLE}
    targets, pad = token_targets(arguments), text_config(model).pad_token_id
    if targets.ndim == 2 and targets.numel():  # `read_batch` refuses any other input
        lasts = torch.full([len(targets)], targets.shape[1] - 1) if ids is None else _last_tokens(ids.cpu(), pad)
        _check_lasts(lasts, arguments.get("attention_mask"), targets.shape, pad)
        targets[torch.arange(len(targets)), lasts] = _READ
    batch, rows = read_batch(engine, model, targets, arguments)
    if len(rows.origins) > len(targets):
        raise Refused("A classifier scores only the last of a row's packed documents. Give each document its own row.")
    tokens = torch.cat([*batch.stream.numbers_of_rows()])[rows.targets != IGNORE]
    device = model.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype
    logits = _at(engine.run(model, batch, ClassLogits()).value, batch.stream, tokens).to(dtype)
    loss = None if labels is None else ForSequenceClassificationLoss(labels, logits, model.config)
    output, as_dict = SequenceClassifierOutputWithPast(loss=loss, logits=logits), arguments.get("return_dict")
    return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()


def _last_tokens(ids: Tensor, pad: int | None) -> Tensor:
    places = torch.arange(ids.shape[-1], device="cpu").expand_as(ids)
    return (places if pad is None else places * (ids != pad)).argmax(-1)


def _check_lasts(lasts: Tensor, mask: object, shape: torch.Size, pad: int | None) -> None:
    if isinstance(mask, Tensor) and mask.shape == shape and not mask.cpu().gather(1, lasts[:, None]).all():
        raise Refused(
            f"The classifier would score a token that attention_mask hides. It reads a row's last token that is not "
            f"config.pad_token_id ({pad}), or the very last of inputs_embeds. Set config.pad_token_id to the "
            "tokenizer's, or pad on the left."
        )


def _at(logits: Tensor, stream: Stream, tokens: Tensor) -> Tensor:
    return logits[upload(stream.find_targets(tokens, torch.full_like(tokens, _READ)), logits.device)]
