"""Split (tensor parallelism) and shard (ZeRO) a model's parameters over the ranks. Each rank reads only its part."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import build_glob_alternation

from longspan.engine.hf.quantised import Sharded4bit
from longspan.engine.hf.structure import layers_of
from longspan.engine.hf.support import quantisation
from longspan.engine.offload.copy_stream import can_pin
from longspan.models.adapter_files import base_name
from longspan.models.lora import whole_tensors
from longspan.models.quantise import quantised_names
from longspan.models.source import Source
from longspan.models.stored import Box, StoredWeights, unfitting
from longspan.options.schema import BuildOptions
from longspan.parallel import tensor
from longspan.parallel.layout import Layout
from longspan.parallel.shard_spec import Partition, ShardSpec, local
from longspan.parallel.shards import keep_gradients_wide, shard

Read = Callable[[Box], Tensor]


def loads_in_shares(options: BuildOptions) -> bool:
    """Whether each rank reads only its part of the weights. If not, transformers loads them whole on every rank."""
    return options.tp_size > 1 or options.shard == "full" or (options.is_divided and options.tuner_type == "full")


def hollow_model(name: str, source: Source, **arguments: Any) -> PreTrainedModel:
    """Build a "hollow" model: each parameter has its full shape, but is one number expanded, and takes no memory.

    Unlike on the meta device, adapters added to it get the same initial values as on a loaded model.
    """
    config = copy.deepcopy(source.config)
    vars(config).pop("quantization_config", None)
    config.name_or_path = name
    with init_empty_weights(include_buffers=False):
        model = source.auto_class.from_config(config, **arguments)
    model.tie_weights()
    wide = _kept_in_fp32(model)
    for buffer in (x for x in model.buffers() if x in wide):
        buffer.data = buffer.float()
    dtypes = {x: torch.float32 if x in wide else x.dtype for x in model.parameters()}
    _replace(model, {x: torch.ones((), dtype=dtype).expand(x.shape) for x, dtype in dtypes.items()})
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(name, revision=source.revision)
    return model


def _kept_in_fp32(model: PreTrainedModel) -> set[Tensor]:
    """The tensors that `from_pretrained` would keep in fp32, such as a router's. `from_config` ignores that rule."""
    if not (patterns := list(model._get_dtype_plan(model.dtype))):
        return set()
    pattern = build_glob_alternation(patterns)[0]
    return {x for name, x in model.state_dict(keep_vars=True).items() if pattern.search(name) and x.is_floating_point()}


def untie_if_stored_apart(model: PreTrainedModel, stored: StoredWeights) -> None:
    """Untie two matrices that the configuration ties but whose stored values differ, as transformers does."""
    for target, origin in list(model.all_tied_weights_keys.items()):
        if target in stored and origin in stored and not torch.equal(stored.read(target), stored.read(origin)):
            owner, _, name = target.rpartition(".")
            setattr(model.get_submodule(owner), name, nn.Parameter(model.get_parameter(origin).detach()))
            del model.all_tied_weights_keys[target]
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def fill(model: PreTrainedModel, stored: StoredWeights, name: str, device: torch.device) -> None:
    """Load every parameter and buffer of a model from `hollow_model`. `name` is the model's name, for errors."""
    saved = model.state_dict().keys()
    if lacking := [key for key, _ in model.named_buffers() if key in saved and key not in stored]:
        raise unfitting(name, lacking)
    values = {}
    for key, x in model.named_parameters():
        value = stored.read(stored_name(model, key, stored), x.shape)
        values[x] = value.to(device, x.dtype, copy=not stored.is_joined(key)).contiguous()
    _replace(model, values)
    load_buffers(model, stored, device)


def divide(
    adapted: nn.Module,
    model: PreTrainedModel,
    config: PreTrainedConfig,
    stored: StoredWeights | None,
    options: BuildOptions,
    layout: Layout,
    device: torch.device,
) -> ShardSpec:
    """Split and shard the parameters of `adapted`, fill in this rank's parts, and return how they are divided.

    `model` is the base model inside `adapted`, and `config` is the checkpoint's configuration. If `stored` is given,
    `model` comes from `hollow_model` and its weights are read from `stored`.
    """
    layers, dtype, shards = layers_of(model), model.dtype, options.shard != "none"
    quantised = quantised_names(model, config, options) if stored else []
    for name in quantised:
        linear = model.get_submodule(name)
        model.set_submodule(name, Sharded4bit.like(linear))
    splits = layout.tensor.size > 1
    dimensions = tensor.split_dimensions(layers, model.config) if splits else {}
    blocks = tensor.blocks_of(layers, model.config) if splits else []
    in_blocks = {x for block in blocks for x in block.parameters()}
    divided = {name: x for name, x in adapted.named_parameters() if stored or x.requires_grad}

    def is_sharded(x: Tensor) -> bool:
        # Such as an fp32 router, which FSDP2 would round to `dtype`.
        is_wide = x.is_floating_point() and x.dtype != dtype
        return shards and (x.requires_grad or options.shard == "full") and not is_wide

    partitions = {
        name: Partition(x.shape, dimensions.get(x), is_sharded(x), x in in_blocks, x.dtype)
        for name, x in divided.items()
    }
    shard_spec = ShardSpec(layout, partitions)
    readers = {name: _reader(adapted, model, name, stored, config, options, device) for name in divided}
    if stored:
        load_buffers(model, stored, device)

    # From here on, each parameter has the shape of this rank's part. A trained parameter that is sharded is kept in
    # fp32, so it needs no separate master copy.
    is_master = {x: x.requires_grad and is_sharded(x) for x in divided.values()}
    _replace(
        adapted,
        {x: torch.empty_like(x, dtype=torch.float32 if is_master[x] else None, device="meta") for x in is_master},
    )
    if splits:
        tensor.narrow(layers, model.config, layout.tensor.size)
        tensor.connect(layers, model.config, layout.tensor)
    whole = [x for name, x in adapted.named_parameters() if name in partitions and not partitions[name].is_sharded]
    _replace(adapted, {x: torch.empty_like(x, device=device) for x in whole})
    if shards:
        # FSDP2 pins each shard and each gradient in RAM, and PyTorch rounds pinned allocations up by as much as 2x.
        sharded = sum(x.nbytes * (1 + x.requires_grad) for x in adapted.parameters() if x.is_meta)
        pins = options.offload_optimizer and device.type == "cuda" and can_pin(2 * sharded // layout.replicas.size)
        shard(
            adapted,
            list(layers),
            layout.replicas,
            layout.weight_mesh(device.type)["replicas"],
            device,
            dtype,
            options.shard == "full",
            options.offload_optimizer,
            pins,
        )
    for name, parameter in adapted.named_parameters():
        if name in readers:
            part = readers.pop(name)(shard_spec.box(name))
            local(parameter).copy_(part.to(divided.pop(name).dtype))  # round as a single-rank run would
    if shards and dtype != torch.float32:
        keep_gradients_wide(adapted)
    return shard_spec


def _reader(
    adapted: nn.Module,
    model: PreTrainedModel,
    name: str,
    stored: StoredWeights | None,
    config: PreTrainedConfig,
    options: BuildOptions,
    device: torch.device,
) -> Read:
    parameter, key = adapted.get_parameter(name), base_name(name)
    owner = adapted.get_submodule(name.rpartition(".")[0])
    if options.adapters and (".lora_" in name or ".modules_to_save." in name or name in whole_tensors(adapted)):
        return lambda box: parameter.detach()[box]
    if stored and ".lora_magnitude_vector." in name:  # DoRA starts from the norms of the weights
        base = adapted.get_submodule(name.partition(".lora_magnitude_vector.")[0]).base_layer
        key = f"{key.partition('.lora_magnitude_vector.')[0]}.weight"
        return lambda box: stored.read(key).to(parameter.dtype).norm(dim=int(isinstance(base, nn.Linear)))[box]
    if not stored or ".lora_" in name:
        return lambda box: parameter.detach()[box]
    if isinstance(owner, Sharded4bit) and parameter is owner.weight:
        return lambda box: _quantise(owner, key, stored, bool(quantisation(config)), options, device)[box]
    return partial(stored.read, stored_name(model, key, stored), parameter.shape)


def stored_name(model: PreTrainedModel, name: str, stored: StoredWeights) -> str:
    """The name under which parameter `name` is stored. A tied matrix is stored under only one of its names."""
    tied = (x for pair in model.all_tied_weights_keys.items() if name in pair for x in pair)
    return next((x for x in (name, *tied) if x in stored), name)


def _quantise(
    linear: Sharded4bit, key: str, stored: StoredWeights, is_packed: bool, options: BuildOptions, device: torch.device
) -> Tensor:
    """Return a matrix's packed 4-bit bytes, and set `linear.quant_state`.

    Every rank quantises the whole matrix, not just its shard, because the block scales are quantised together.
    """
    from bitsandbytes import functional

    dtype = getattr(torch, options.torch_dtype)
    if is_packed:
        packed, linear.quant_state = stored.read(key), functional.QuantState.from_dict(stored.beside(key), device)
    else:
        packed, linear.quant_state = functional.quantize_4bit(
            stored.read(key, torch.Size([linear.out_features, linear.in_features])).to(device, dtype),
            compress_statistics=options.bnb_4bit_use_double_quant,
            quant_type=options.bnb_4bit_quant_type,
        )
    return packed.flatten().view(torch.uint8)


def load_buffers(model: PreTrainedModel, stored: StoredWeights, device: torch.device) -> None:
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        is_stored = name in saved and base_name(name) in stored
        value = stored.read(base_name(name), buffer.shape) if is_stored else buffer
        buffer.data = value.to(device, buffer.dtype, copy=True)


def _replace(model: nn.Module, values: dict[Any, Tensor]) -> None:
    """Replace each parameter that is a key of `values` by a new parameter with that value. Tied ones stay tied."""
    new = {old: nn.Parameter(value, old.requires_grad) for old, value in values.items()}
    for module in model.modules():
        for name, old in module._parameters.items():
            if old in new:
                module._parameters[name] = new[old]
