"""One call of a prepared model with labels: read its arguments, then run the stages in order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longspan.attention.kernel import sum_dtype
from longspan.engine.embedding import embed
from longspan.engine.layer import TiledLayer
from longspan.engine.loss import TiledLoss
from longspan.engine.progress import Progress
from longspan.engine.replay import Autocast
from longspan.engine.settings import Settings, auto_tile_size, has_room_for_attention
from longspan.engine.spread import Spread
from longspan.engine.stream import IGNORE, cut_tiles, make_stream, targets_of
from longspan.engine.support import check_model
from longspan.engine.walk import Walk
from longspan.errors import Refused
from longspan.parallel.exchange import Exchange

# Arguments that change nothing about the loss. Collators pass the last ones beside position_ids, which say the same.
_IDLE = {"use_cache", "return_dict", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


@dataclass
class Engine:
    """The settings of a prepared model; None stands for auto. It holds no state of any call."""

    tile_size: int | None = None
    offload: str = "auto"
    attn_impl: str = "auto"
    keep_attention: bool | None = None
    on_progress: Callable[[float], None] | None = None  # given the share of a forward and backward pass that is done
    spread: Spread = field(default_factory=Spread)

    def loss(
        self,
        model: PreTrainedModel,
        labels: Tensor,
        shift_labels: Tensor | None = None,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **others: Any,
    ) -> tuple[Tensor, Tensor]:
        """The loss, and how many labelled tokens were the model's first guess."""
        check_model(model)
        check_offload(self.offload, model.device)
        _check_others(others, position_ids)
        targets = targets_of(labels) if shift_labels is None else shift_labels
        tokens = _flat_tokens(input_ids, inputs_embeds, targets, model.device)
        stream = make_stream(targets, attention_mask, position_ids)
        labelled = stream.targets[stream.targets != IGNORE]
        if ((labelled < 0) | (labelled >= model.config.vocab_size)).any():
            raise Refused(f"labels must be {IGNORE} or token ids below {model.config.vocab_size}.")
        divisor = torch.as_tensor(len(labelled) if num_items_in_batch is None else num_items_in_batch).reshape(())
        divisor = divisor.to(model.device, sum_dtype(model.dtype))

        config, device, spread = model.config, model.device, self.spread
        ranks, grid = spread.ranks, spread.grid
        settings = spread.agree(model, tokens, stream, divisor, self._settings(model, -(-len(stream) // ranks.size)))
        tiles = cut_tiles(stream, settings.tile_size, device, grid, ranks.rank)
        exchange = Exchange(ranks, grid, config.num_attention_heads, config.num_key_value_heads, device)
        progress = Progress(config, tiles, torch.is_grad_enabled(), self.on_progress)
        walk = Walk(model, device, settings, tiles, exchange, spread.summing, Autocast(device), progress)
        with walk.emptied_on_error(), ranks.drawing_apart(device):
            link = embed(walk, tokens, stream.last_position)
            for depth in range(len(walk.layers)):
                link = TiledLayer(walk, depth, link).forward()
            return TiledLoss(walk, link, divisor.where(divisor != 0, 1), len(labelled) > 0).forward()

    def _settings(self, model: PreTrainedModel, tokens: int) -> Settings:
        tile_size = self.tile_size or auto_tile_size(model.device).size
        keep = self.keep_attention
        if keep is None:
            keep = has_room_for_attention(model, tokens, tile_size, model.device)
        return Settings(tile_size, self.attn_impl, keep)


def check_offload(offload: str, device: torch.device) -> None:
    """The store is on the model's device, which for a model on the CPU is all that "cpu" asks."""
    if offload not in ("auto", "none", device.type):
        raise Refused(f"offload {offload!r} is not available: activations stay on {device}. Use offload auto or none.")


def _check_others(others: dict[str, Any], position_ids: Tensor | None) -> None:
    for name, value in others.items():
        unset = value is None or (isinstance(value, int) and not value)
        if not unset and name not in _IDLE:
            raise Refused(
                f"A prepared model cannot take `{name}` together with labels: it returns the loss alone. "
                "Leave it out, or call the model without labels."
            )
    if others.get("cu_seq_lens_q") is not None and position_ids is None:
        raise Refused("Packed documents are told apart by position_ids. Pass them beside cu_seq_lens_q.")


def _flat_tokens(ids: Tensor | None, embeds: Tensor | None, targets: Tensor, device: torch.device) -> Tensor:
    tokens = embeds if ids is None else ids
    if tokens is None or (ids is not None and embeds is not None):
        raise Refused("Pass exactly one of input_ids and inputs_embeds.")
    if tokens.shape[:2] != targets.shape or not targets.numel():
        raise Refused(
            f"Inputs and labels must both be [rows, length] and not empty, not {tuple(tokens.shape)} and "
            f"{tuple(targets.shape)}."
        )
    if tokens.device != device:
        raise Refused(
            f"The inputs are on {tokens.device} and the model is on {device}. Move them there. "
            "For several GPUs start one process each; nn.DataParallel cannot run a prepared model."
        )
    return tokens.flatten(0, 1)
