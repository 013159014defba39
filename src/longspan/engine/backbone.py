"""Run a prepared model's backbone (the model without its LM head) in tiles.

Trainers that compute the loss themselves, as TRL's do, call the backbone to get the last hidden states.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from longspan.engine import arguments
from longspan.engine.engine import Engine
from longspan.engine.frequencies import ExactFrequencies
from longspan.engine.hf import attention_interface
from longspan.engine.hf.embed_and_head import steady_length
from longspan.engine.hf.structure import backbone_of, decoder_of, text_config
from longspan.engine.hf.support import is_tested
from longspan.engine.settings import tile_sizes
from longspan.utils.errors import Refused
from longspan.utils.notices import notify

_TOKENS = ("input_ids", "inputs_embeds")
_CACHES = ("cache", "past_key_values")  # the cache argument's current name, and its name in transformers 5.17


class BackboneForward:
    """Takes the place of the backbone's `forward`, and keeps its signature."""

    def __init__(self, lm: PreTrainedModel, engine: Engine) -> None:
        self._lm, self._engine, backbone = lm, engine, backbone_of(lm)
        self.__wrapped__, self.was_patched = backbone.forward, "forward" in vars(backbone)
        self._positional = list(inspect.signature(type(backbone).forward).parameters)[1:]
        self.is_stock_call = False  # True while the whole model runs its stock code to compute logits
        self.frequencies = ExactFrequencies(decoder_of(lm))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lm, config = self._lm, text_config(self._lm)
        # The engine itself is calling, to run the embedding or the head.
        if config._attn_implementation in attention_interface.NAMES:
            return self.__wrapped__(*args, **kwargs)
        named = dict(zip(self._positional, args, strict=False), **kwargs)
        if self.is_stock_call:
            return self._prefill(named) if self._can_prefill_in_tiles(named) else self.__wrapped__(*args, **kwargs)
        self.frequencies.restore()
        trains = lm.training and torch.is_grad_enabled()
        try:
            if named.get("use_cache") or (named.get("use_cache") is None and config.use_cache and not trains):
                raise Refused("A call in tiles cannot return a KV cache. Pass use_cache=False.")
            output = arguments.hidden_states(self._engine, lm, dict(named))
        except Refused as refusal:
            if trains:
                raise
            notify(f"The backbone runs untiled, so it needs as much memory as the stock model. {refusal}")
            return self.__wrapped__(*args, **kwargs)
        return output.to_tuple() if named.get("return_dict") is False else output

    def is_long_and_uncached(self, named: dict[str, Any]) -> bool:
        """Whether a call for logits has more tokens than a tile, and no KV cache that would let it run in parts."""
        return _given(named, _CACHES) is None and self._is_over_a_tile(named)

    def _is_over_a_tile(self, named: dict[str, Any]) -> bool:
        tokens = _given(named, _TOKENS)
        return tokens is not None and tokens.shape[1] > self._tile_length(tokens)

    def _tile_length(self, tokens: Tensor) -> int:
        """How many tokens of each row fit in one tile."""
        size = self._engine.config.tile_size or tile_sizes(self._lm, tokens.device.type)[0]
        return max(1, size // len(tokens))

    def _can_prefill_in_tiles(self, named: dict[str, Any]) -> bool:
        """Whether this call is a long prompt from `generate` that gives the same result when it is run in parts."""
        mask, cache = named.get("attention_mask"), _given(named, _CACHES)
        known = {*_TOKENS, *_CACHES, "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep"}
        return (
            self._is_over_a_tile(named)
            and isinstance(cache, Cache)
            and not (cache.is_compileable or torch.is_grad_enabled() or steady_length(text_config(self._lm)))
            and is_tested(self._lm)
            and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2))
            and not any(isinstance(value, Tensor) or value for name, value in named.items() if name not in known)
        )

    def _prefill(self, named: dict[str, Any]) -> Any:
        """Run the stock code on the prompt one tile at a time. Each tile sees the earlier ones in the KV cache."""
        tokens, parts = _given(named, _TOKENS), []
        length, size = tokens.shape[1], self._tile_length(tokens)
        for start in range(0, length, size):
            stop = min(start + size, length)
            own = {name: named[name][:, start:stop] for name in _TOKENS if named.get(name) is not None}
            if (positions := named.get("position_ids")) is not None:
                own["position_ids"] = positions[..., start:stop]
            if (mask := named.get("attention_mask")) is not None:
                own["attention_mask"] = mask[:, : mask.shape[1] - length + stop]
            output = self.__wrapped__(**named | own | {"return_dict": True})
            parts.append(output.last_hidden_state)
        output.last_hidden_state = torch.cat(parts, 1)
        return output


def _given(named: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((named[name] for name in names if named.get(name) is not None), None)
