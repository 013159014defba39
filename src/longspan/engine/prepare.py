"""`prepare` and `unprepare`: give one model object a `forward` that sends calls with labels to the engine."""

import inspect
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, Literal, TypeVar

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.attention.select import check_attn_impl
from longspan.engine import arguments
from longspan.engine.backbone import BackboneForward
from longspan.engine.classifier import classify
from longspan.engine.engine import Engine, Progress
from longspan.engine.fused.liger import check_liger
from longspan.engine.hf import attention_interface
from longspan.engine.hf.hub_kernels import remove_hub_kernels
from longspan.engine.hf.structure import backbone_of, decoder_of, is_classifier, layers_of, sizes_of
from longspan.engine.hf.support import check_adapter, check_model
from longspan.engine.offload import copy_stream
from longspan.engine.offload.disk import offload_folder
from longspan.engine.offload.weights import onload_layers, prefetching_hooks
from longspan.engine.selfcheck.parity import check_exact
from longspan.engine.settings import OFFLOADS, EngineConfig
from longspan.engine.tiled.heads import Head, Output
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.engine.token_batch import TokenBatch
from longspan.parallel.grid import choose_grid
from longspan.parallel.ranks import Ranks
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.swap import swapped

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    tile_size: int | Literal["auto"] | None = "auto",
    offload: str = "auto",
    group: "torch.distributed.ProcessGroup | None" = None,
    *,
    attn_impl: str = "auto",
    keep_attention: bool | None = None,
    sequence_parallel_mode: str = "auto",
    stream_kv: bool | None = None,
    offload_weights: bool = False,
    offload_dir: str | os.PathLike[str] | None = None,
    use_liger_kernel: bool | Literal["auto"] | None = "auto",
    keep_layers: float | None = None,
    keep_inputs: int | Literal["auto"] | None = "auto",
    share_prefix: bool = True,
    overlap_groups: int | None = None,
) -> Model:
    """Make a transformers or PEFT causal language model compute its loss tile by tile. Works in place.

    Parameters, their names and the state dict stay as they are. A call with `labels` returns the stock loss and leads
    to the stock gradients, with `logits` None. A call without labels, and `generate`, run the stock code.
    A call of the backbone, as TRL's trainers make, runs in tiles too. So does every call of a sequence classifier,
    which returns the stock logits.

    Args:
        tile_size: Tokens that a layer sees at once on each rank, counted over all rows of the batch. "auto" chooses
            a size for each call.
        offload: Where activations are offloaded until the backward pass: "none", "cpu" or "disk". "auto" keeps them on
            the device while they fit. Except with "none", they spill from a full device to CPU memory, then to disk.
        group: The ranks that share each call's tokens. Every one of them passes the same whole batch, and gets the
            whole loss and the summed gradients.
        attn_impl: "auto", "flash_attention_2" (or 3, or 4), "cudnn", "sdpa" or "eager".
        keep_attention: Keep attention's outputs for the backward pass (faster) or recompute them (about half the
            memory per token). None keeps them when they fit.
        sequence_parallel_mode: What the group exchanges around attention: "ulysses", "gather", or "auto" for a mix.
        stream_kv: Offload one layer's keys and values too. None offloads them only when they would not fit.
        offload_weights: Keep the layers' frozen weights in CPU memory. The model may be passed with them already there.
        offload_dir: The folder for offloading to disk. Default: the system's temporary folder.
        use_liger_kernel: Use Liger's norm, SwiGLU, RoPE and loss kernels inside the tiles. "auto" uses them on a GPU,
            if Liger is installed and passes a check.
        keep_layers: How many layers keep their activations for the backward pass and are not recomputed. It may be a
            fraction, such as 2.5. None keeps as many as there is spare memory for, unless `tile_size` is given or
            the model has gradient checkpointing on.
        keep_inputs: The most layers whose inputs are held at once. The backward pass makes the others again, by running
            layers forward once more. "auto" holds as many as fit without offloading to disk.
        share_prefix: If rows of a batch, or packed documents, begin with the same tokens, compute that prefix once.
        overlap_groups: Split a rank's heads into this many groups, so that the exchange of one overlaps the attention
            of another. None takes the fastest of 1, 2 and 4 on GPUs, and 1 on a CPU.

    Raises:
        Refused: The engine cannot run this model exactly, or a setting is not valid.
    """
    heads = sizes_of(_checked_lm(model, offload_weights).config).heads
    if offload not in OFFLOADS:
        raise Refused(f"offload cannot be {offload!r}. Use one of: {', '.join(OFFLOADS)}.")
    if stream_kv and offload == "none":
        raise Refused("stream_kv offloads keys and values, but offload is 'none'. Set offload to auto, cpu or disk.")
    offload_folder(offload_dir)
    check_attn_impl(attn_impl)
    if keep_layers is not None and not (type(keep_layers) in (int, float) and keep_layers >= 0):
        raise Refused(f"keep_layers must be a number from 0 up, or None, not {keep_layers!r}.")
    if overlap_groups is not None and (type(overlap_groups) is not int or overlap_groups < 1):
        raise Refused(f"overlap_groups must be a positive whole number, or None, not {overlap_groups!r}.")
    if keep_inputs not in ("auto", None) and not (type(keep_inputs) is int and keep_inputs >= 1):
        raise Refused(f"keep_inputs must be a positive whole number or 'auto', not {keep_inputs!r}.")
    if use_liger_kernel not in ("auto", None, True, False):
        raise Refused(f"use_liger_kernel cannot be {use_liger_kernel!r}. Use 'auto', True or False.")
    size = None if tile_size == "auto" else tile_size
    if size is not None and (type(size) is not int or size < 1):
        raise Refused(f"tile_size must be a positive whole number or 'auto', not {tile_size!r}.")
    config = EngineConfig(
        tile_size=size,
        offload=offload,
        keep_attention=keep_attention,
        stream_kv=stream_kv,
        offload_weights=offload_weights,
        offload_dir=offload_dir,
        use_liger_kernel=None if use_liger_kernel in ("auto", None) else bool(use_liger_kernel),
        keep_layers=keep_layers,
        overlap_groups=overlap_groups,
        keep_inputs=None if keep_inputs == "auto" else keep_inputs,
    )
    ranks = Ranks(group)
    grid = choose_grid(sequence_parallel_mode, ranks.size, heads).grid
    _attach(causal_lm(model), Engine(config, attn_impl, Parallelism(ranks, grid), share_prefix=bool(share_prefix)))
    return model


def attach(model: nn.Module, engine: Engine) -> None:
    """Like `prepare`, but with an engine that the caller has built. It replaces any engine that the model has."""
    _attach(_checked_lm(model, engine.config.offload_weights), engine)


def unprepare(model: Model) -> Model:
    """Undo `prepare`, in place. A model that is not prepared is returned as it is."""
    lm = causal_lm(model)
    _detach(lm)
    # If other code has wrapped our `forward`, ours cannot be removed. With no engine it just calls the stock one.
    if hasattr(lm.forward, "longspan_dispatcher") and not hasattr(lm.forward, "__wrapped__"):
        del lm.forward
    return model


def run(model: nn.Module, batch: TokenBatch, head: Head, on_progress: Progress | None = None) -> Output:
    """Compute `head` on `batch` with a prepared model. This is how the commands call the engine.

    The call goes through the model's `__call__`, because FSDP2 gathers the embedding and the LM head there.
    """
    return model(tiled_call=lambda engine, lm, _: engine.run(lm, batch, head, on_progress))


def engine_of(model: nn.Module) -> Engine:
    return causal_lm(model)._longspan.engine


def token_logprobs(
    model: nn.Module,
    input_ids: Tensor | None = None,
    *,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    temperature: float = 1.0,
    **inputs: Tensor,
) -> Tensor:
    """The log-probability of each of `labels[:, 1:]`, and 0 where that is -100: [rows, length - 1], in fp32.

    The result is differentiable, so any loss can be built on it. The call needs as much memory as an ordinary call
    with `labels`. If the model was prepared with a `group`, every rank gets the whole result.

    Args:
        model: A prepared model, or a wrapper around one, such as DDP.
        temperature: The logits are divided by it.
        inputs: `position_ids` or `inputs_embeds`.
    """
    if not any("_longspan" in vars(module) for module in model.modules()):
        raise Refused("token_logprobs needs a prepared model. Call longspan.prepare(model) first.")
    if isinstance(temperature, bool) or not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
        raise Refused(f"temperature must be a number above 0, not {temperature!r}.")
    if not isinstance(labels, Tensor):
        raise Refused("token_logprobs needs labels: the token ids to score, and -100 at all other positions.")
    inputs |= {"labels": labels} | ({} if input_ids is None else {"input_ids": input_ids})
    call = partial(arguments.logprobs, temperature=temperature)
    return model(**inputs, attention_mask=attention_mask, tiled_call=call).value


class _Guard:
    """Refuses a training call made directly to the text decoder inside a wrapper, such as a multimodal model.

    Such a call would bypass the tiles, and silently need as much memory as the stock model.
    """

    def __init__(self, backbone: BackboneForward) -> None:
        self._backbone = backbone

    def __call__(self, decoder: PreTrainedModel, args: tuple[Any, ...]) -> None:
        invited = self._backbone.is_stock_call or decoder.config._attn_implementation in attention_interface.NAMES
        if decoder.training and torch.is_grad_enabled() and not invited:
            raise Refused(
                "The text decoder of a prepared model was called directly for training, which bypasses the tiled "
                "engine. Call the model or its base_model, or longspan.unprepare(model) first."
            )


@dataclass
class _Attachment:
    """What `prepare` adds to a model. It is stored on the model, so a deep copy of the model gets a separate one."""

    engine: Engine
    backbone: BackboneForward
    hook: torch.utils.hooks.RemovableHandle | None


def _checked_lm(model: nn.Module, offload_weights: bool) -> PreTrainedModel:
    lm = causal_lm(model)
    if isinstance(model, PeftModel):
        for adapter in model.peft_config.values():
            check_adapter(adapter)
    remove_hub_kernels(lm)
    check_model(lm, offload_weights)
    check_exact(lm)
    return lm


def _attach(lm: PreTrainedModel, engine: Engine) -> None:
    if engine.config.use_liger_kernel:
        # Ask the mesh for the device, because the shards may be offloaded to CPU memory.
        mesh = getattr(next(lm.parameters()), "device_mesh", None)
        check_liger(mesh.device_type if mesh else lm.device.type)
    if "forward" not in vars(lm) or getattr(lm.forward, "__func__", None) is type(lm).forward:
        lm.forward = MethodType(_dispatcher(type(lm)), lm)
    elif not hasattr(inspect.unwrap(lm.forward), "longspan_dispatcher"):  # accelerate wraps ours for autocast
        raise Refused(
            "Something has replaced this model's forward (a trainer, a device map, a kernel patch), and the engine "
            "would skip the replacement. Call longspan.prepare first, on a freshly loaded model."
        )
    _detach(lm, stay_offloaded=engine.config.offload_weights)
    engine.offloaded_layers(lm, copy_stream.copier_for(lm.device))
    backbone, decoder, forward = backbone_of(lm), decoder_of(lm), BackboneForward(lm, engine)
    forward.frequencies.restore()
    backbone.forward = forward
    hook = None if decoder is backbone else decoder.register_forward_pre_hook(_Guard(forward))
    lm._longspan = _Attachment(engine, forward, hook)


def _detach(lm: PreTrainedModel, stay_offloaded: bool = False) -> None:
    if attachment := vars(lm).pop("_longspan", None):
        if attachment.hook:
            attachment.hook.remove()
        backbone = backbone_of(lm)
        backbone.forward = attachment.backbone.__wrapped__
        if not attachment.backbone.was_patched:
            del backbone.forward
        if attachment.engine.config.offload_weights and not stay_offloaded:
            onload_layers(list(layers_of(lm)), lm.device)


def causal_lm(model: nn.Module) -> PreTrainedModel:
    lm = model.get_base_model() if isinstance(model, PeftModel) else model
    if not isinstance(lm, PreTrainedModel):
        raise Refused(
            f"Expected a transformers or PEFT causal language model or classifier, not {type(model).__name__}. "
            "Prepare the model before wrapping it."
        )
    return lm


def _dispatcher(kind: type[PreTrainedModel]) -> Callable[..., Any]:
    """Build the `forward` of a prepared model. It keeps the stock signature, which Trainer and `generate` inspect."""
    signature = inspect.signature(kind.forward)
    positional = list(signature.parameters)[1:]

    def forward(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        attachment = vars(self).get("_longspan")
        if attachment is None:
            return kind.forward(self, *args, **kwargs)
        attachment.backbone.frequencies.restore()
        named = dict(zip(positional, args, strict=False), **kwargs)
        tiled_call = named.pop("tiled_call", None)  # from `run` or `token_logprobs`
        if tiled_call is None and is_classifier(self):
            tiled_call = classify
        if tiled_call is None and named.get("labels") is None:
            trains = self.training and torch.is_grad_enabled()
            if trains and attachment.engine.config.offload_weights:
                raise Refused("With offload_weights, training must run in tiles, which needs labels. Pass labels.")
            if trains or attachment.backbone.is_long_and_uncached(named):
                notify(
                    "Without labels a prepared model runs untiled, so it needs as much memory as the stock model. "
                    "For a custom loss, or to score rows, use longspan.token_logprobs."
                )
            copies = copy_stream.copier_for(self.device)
            weights = prefetching_hooks(attachment.engine.offloaded_layers(self, copies), copies)
            with swapped(attachment.backbone, "is_stock_call", True), weights:
                return kind.forward(self, *args, **kwargs)
        return (tiled_call or arguments.loss)(attachment.engine, self, named)

    vars(forward).update(__signature__=signature, longspan_dispatcher=True)
    return forward
