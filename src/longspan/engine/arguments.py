"""Read the arguments of a call. One that would change the stock model's loss is either used or refused."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longspan.batch.row import IGNORE
from longspan.engine.hf.adapters import adapter_names
from longspan.engine.hf.structure import text_config
from longspan.utils.errors import Refused

# These change nothing about the loss. Collators pass the last ones beside position_ids, which say the same.
_IDLE = {"use_cache", "return_dict", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
# These change nothing at one value,
_NEUTRAL = {"is_causal": True, "ignore_index": IGNORE, "logits_to_keep": 0, "num_logits_to_keep": 0}
# and switches that begin like this, when they are off.
_SWITCHES = ("output_", "return_", "use_", "skip_")


def check_others(model: PreTrainedModel, others: dict[str, Any], position_ids: Tensor | None) -> None:
    """`others` are the arguments that the engine does not use."""
    for name, value in others.items():
        if value is None or name in _IDLE or _is_neutral(model, name, value):
            continue
        if name in _NEUTRAL:
            raise Refused(
                f"In tiles, a prepared model takes only `{name}={_NEUTRAL[name]}`. "
                "Leave it out, or call the whole model without labels."
            )
        raise Refused(
            f"A prepared model cannot take `{name}` in tiles, which keep no other output. "
            "Leave it out, or call the whole model without labels."
        )
    if others.get("cu_seq_lens_q") is not None and position_ids is None:
        raise Refused("Packed documents are told apart by position_ids. Pass them beside cu_seq_lens_q.")
    if len(adapter_names(model) or ()) > 1:
        raise Refused(
            "With labels, a prepared model cannot take `adapter_names` for several rows, because a tile mixes rows. "
            "Call it once for each adapter."
        )


def flat_tokens(ids: Tensor | None, embeds: Tensor | None, targets: Tensor, device: torch.device) -> Tensor:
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


def _is_neutral(model: PreTrainedModel, name: str, value: Any) -> bool:
    if name in ("token_type_ids", "mm_token_type_ids"):  # beside a vision tower, 0 marks text
        return text_config(model) is not model.config and not value.any()
    if not isinstance(value, int):
        return False
    return value == _NEUTRAL[name] if name in _NEUTRAL else name.startswith(_SWITCHES) and not value
