"""The backbone of a prepared model. Trainers with a loss of their own call it for the last hidden states."""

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
_CACHES = ("cache", "past_key_values")  # its name today, and in transformers 5.17


class BackboneForward:
    """Takes the place of the backbone's `forward`, and keeps its signature."""

    def __init__(self, lm: PreTrainedModel, engine: Engine) -> None:
        self._lm, self._engine, backbone = lm, engine, backbone_of(lm)
        self.__wrapped__, self.was_patched = backbone.forward, "forward" in vars(backbone)
        self._positional = list(inspect.signature(type(backbone).forward).parameters)[1:]
        self.is_stock_call = False  # the model around it is running its own code, for logits
        self.frequencies = ExactFrequencies(decoder_of(lm))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lm, config = self._lm, text_config(self._lm)
        if config._attn_implementation in attention_interface.NAMES:  # the engine is running the two ends
            return self.__wrapped__(*args, **kwargs)
        named = dict(zip(self._positional, args, strict=False), **kwargs)
        if self.is_stock_call:
            return self._prefill(named) if self._can_prefill_in_tiles(named) else self.__wrapped__(*args, **kwargs)
        self.frequencies.restore()
        trains = lm.training and torch.is_grad_enabled()
        try:
            if named.get("use_cache") or (named.get("use_cache") is None and config.use_cache and not trains):
                raise Refused("Tiles keep no cache. Pass use_cache=False.")
            output = arguments.hidden_states(self._engine, lm, dict(named))
        except Refused as refusal:
            if trains:
                raise
            notify(f"The backbone runs untiled, in the stock model's memory. {refusal}")
            return self.__wrapped__(*args, **kwargs)
        return output.to_tuple() if named.get("return_dict") is False else output

    def is_long_and_uncached(self, named: dict[str, Any]) -> bool:
        """Whether a call of the model for its logits would run more than a tile at once."""
        return _given(named, _CACHES) is None and self._is_over_a_tile(named)

    def _is_over_a_tile(self, named: dict[str, Any]) -> bool:
        tokens = _given(named, _TOKENS)
        return tokens is not None and tokens.shape[1] > self._tile_length(tokens)

    def _tile_length(self, tokens: Tensor) -> int:
        """For each row."""
        size = self._engine.config.tile_size or tile_sizes(self._lm, tokens.device.type)[0]
        return max(1, size // len(tokens))

    def _can_prefill_in_tiles(self, named: dict[str, Any]) -> bool:
        """Whether it is a long prompt of `generate`, with nothing that depends on seeing it whole."""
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
        """The stock code, on one part of the prompt after another. The cache carries what they need of each other."""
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
