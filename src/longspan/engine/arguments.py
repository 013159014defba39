"""Convert transformers' arguments (a padded batch) to a `TokenBatch`, and the result back to the batch's shape.

No argument is silently ignored if it would change the stock model's result. It is either used or refused.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeModelOutputWithPast

from longspan.batch.row import IGNORE
from longspan.engine.engine import Engine
from longspan.engine.hf.adapters import adapter_names
from longspan.engine.hf.structure import is_classifier, text_config
from longspan.engine.hf.support import has_relative_positions
from longspan.engine.selfcheck.padding import stock_positions
from longspan.engine.tiled.heads import CrossEntropy, HiddenStates, Logprobs, Output
from longspan.engine.tiled.stream import Stream, make_stream, targets_of
from longspan.engine.token_batch import TokenBatch
from longspan.engine.vision.call import VisualCall
from longspan.engine.vision.inputs import take_visuals
from longspan.utils.devices import upload
from longspan.utils.errors import Refused

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
# Arguments that never affect the loss. Collators pass the cu_seq_lens, max_length and seq_idx ones along with
# position_ids, which already say where each document begins.
_IDLE = {"use_cache", "return_dict", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
# Arguments that are accepted only with the value given here, at which they have no effect.
_NEUTRAL = {"is_causal": True, "ignore_index": IGNORE, "logits_to_keep": 0, "num_logits_to_keep": 0}
# Flags whose names begin like this are accepted when they are off, as in `output_attentions=False`.
_SWITCHES = ("output_", "return_", "use_", "skip_")


def loss(engine: Engine, model: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    """Run a call of the model that has `labels`, and return the loss in transformers' output format."""
    labels, shifted = arguments.pop("labels"), arguments.pop("shift_labels", None)
    divisor, routers = arguments.pop("num_items_in_batch", None), _wants_routers(model, arguments)
    batch = read_batch(engine, model, targets_of(labels) if shifted is None else shifted, arguments)[0]
    if divisor is None:
        divisor = int(batch.stream.all_targets()[:, 2].sum())
    weight = getattr(model, "router_aux_loss_coef", getattr(text_config(model), "router_aux_loss_coef", 0.0))
    found = engine.run(model, batch, CrossEntropy(divisor, routers, weight))
    output = CausalLMOutputWithPast(loss=found.value)
    # Set as attributes, because Trainer would mistake extra output fields for logits.
    output.correct_tokens, output.aux_loss = found.correct, found.balance
    as_dict = arguments.get("return_dict")
    return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()


def logprobs(engine: Engine, model: PreTrainedModel, arguments: dict[str, Any], temperature: float) -> Output:
    """The log-probabilities of `labels[:, 1:]`, with 0 where there is no label."""
    labels, routers = arguments.pop("labels"), bool(arguments.pop("output_router_logits", False))
    batch, rows = read_batch(engine, model, targets_of(labels), arguments)
    found, labelled = engine.run(model, batch, Logprobs(routers, temperature)), rows.targets != IGNORE
    numbers = batch.stream.find_targets(torch.cat([*batch.stream.numbers_of_rows()])[labelled], rows.targets[labelled])
    return Output(_in_batch(found.value, numbers, rows.places[labelled], labels.shape)[:, :-1])


def hidden_states(engine: Engine, model: PreTrainedModel, arguments: dict[str, Any]) -> MoeModelOutputWithPast:
    """Run a call of the backbone, and return the last hidden states, with zeros at padding."""
    targets = token_targets(arguments)
    head = HiddenStates(targets.numel(), _wants_routers(model, arguments))
    batch, rows = read_batch(engine, model, targets, arguments)
    found, numbers = engine.run(model, batch, head), torch.cat([*batch.stream.numbers_of_rows()])
    hidden, *routed = (_in_batch(x, numbers, rows.places, targets.shape) for x in (found.value, *found.router_logits))
    return MoeModelOutputWithPast(hidden, router_logits=tuple(x.flatten(0, 1) for x in routed) or None)


def token_targets(arguments: dict[str, Any]) -> Tensor:
    """Return targets in the shape of the call's tokens, all IGNORE."""
    given = next((arguments[x] for x in ("input_ids", "inputs_embeds") if arguments.get(x) is not None), None)
    return torch.full(() if given is None else given.shape[:2], IGNORE, device="cpu")


def read_batch(
    engine: Engine, model: PreTrainedModel, targets: Tensor, arguments: dict[str, Any]
) -> tuple[TokenBatch, Stream]:
    """Return the engine's batch, and also the stream as it was before shared prefixes were merged."""
    ids, embeds, mask, positions = (arguments.pop(name, None) for name in _INPUTS)
    visuals = take_visuals(model, ids, arguments)
    shown = VisualCall.take(model, visuals, ids, positions, arguments) if visuals else None
    positions = stock_positions(model, mask, shown.text_positions if shown else positions)
    _check_others(model, arguments, positions)
    tokens, stream = _flat_tokens(ids, embeds, targets, model.device), make_stream(targets, mask, positions)
    batch = TokenBatch(tokens, stream, shown.rows(stream) if shown else ())
    if not engine.share_prefix or (shown and shown.grid is not None):
        return batch, stream
    return batch.with_prefixes_shared(has_relative_positions(model)), stream


def _wants_routers(model: PreTrainedModel, arguments: dict[str, Any]) -> bool:
    asked = arguments.pop("output_router_logits", None)
    return getattr(text_config(model), "output_router_logits", False) if asked is None else asked


def _in_batch(values: Tensor, numbers: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
    """Scatter `values[numbers]` to `places` of a flattened batch of zeros, and reshape it to [rows, length, ...]."""
    if len(values) == shape.numel() and torch.equal(numbers, places) and len(places) == len(values):
        return values.unflatten(0, shape)
    index = upload(numbers.new_full([shape.numel()], -1).index_put_([places], numbers).view(shape), values.device)
    values = values if len(values) else torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    return values[index].masked_fill_((index < 0).view(*shape, *[1] * (values.ndim - 1)), 0)


def _check_others(model: PreTrainedModel, others: dict[str, Any], position_ids: Tensor | None) -> None:
    """Refuse any argument that the engine does not use (`others`) if it would change the stock model's result."""
    way = "call longspan.unprepare(model)" if is_classifier(model) else "call the whole model without labels"
    for name, value in others.items():
        if value is None or name in _IDLE or _is_neutral(model, name, value):
            continue
        if name in _NEUTRAL:
            raise Refused(
                f"When a prepared model runs in tiles, `{name}` can only be {_NEUTRAL[name]}. Leave it out, or {way}."
            )
        raise Refused(
            f"A prepared model cannot take `{name}` when it runs in tiles, because tiles keep no extra outputs. "
            f"Leave it out, or {way}."
        )
    if others.get("cu_seq_lens_q") is not None and position_ids is None:
        raise Refused("cu_seq_lens_q alone does not separate packed documents. Pass position_ids as well.")
    if len(adapter_names(model) or ()) > 1:
        raise Refused(
            "With labels, a prepared model cannot take `adapter_names` for several rows, because a tile mixes rows. "
            "Call it once for each adapter."
        )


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
            f"The inputs are on {tokens.device} and the model is on {device}. Move the inputs to {device}. "
            "For several GPUs, start one process per GPU: nn.DataParallel cannot run a prepared model."
        )
    return tokens.flatten(0, 1)


def _is_neutral(model: PreTrainedModel, name: str, value: Any) -> bool:
    if name in ("token_type_ids", "mm_token_type_ids"):  # in a multimodal model, type 0 means text
        return text_config(model) is not model.config and not value.any()
    if not isinstance(value, int):
        return False
    return value == _NEUTRAL[name] if name in _NEUTRAL else name.startswith(_SWITCHES) and not value
