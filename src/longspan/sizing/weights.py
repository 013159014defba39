"""The memory that does not depend on row length: weights, gradients and optimizer state, calculated from shapes."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from longspan.engine.hf.structure import layers_of
from longspan.engine.hf.support import quantisation
from longspan.engine.offload.packing import pack
from longspan.engine.offload.tiers import power_of_two
from longspan.engine.offload.weights import frozen_parameters
from longspan.engine.tables import device_parameters
from longspan.models.divide import loads_in_shares
from longspan.models.galore import projected_names, projected_shape
from longspan.models.quantise import packed_size, quantised_names, with_exact_state
from longspan.options.schema import BuildOptions

_LEAST_8BIT = 4096  # bitsandbytes keeps the state of a smaller tensor in fp32


class Weights(NamedTuple):
    """One rank's memory for weights, gradients and optimizer state, in bytes."""

    weights: float  # on the device
    gradients: float
    optimizer: float  # the optimizer's state, including the fp32 master weights
    frozen_on_host: float
    update: float  # temporary memory during the optimizer step
    mapped: float  # on a CPU, the memory-mapped file pages of weights that were then quantised or stacked

    gathered: float = 0  # full copies of the sharded weights that are in use, and their gradients
    offloaded: float = 0  # the optimizer's state and any shards that are kept in CPU memory
    moved: float = 0  # the shards that this rank sends in one call of the model
    tables: float = 0  # n-gram embedding tables, which stay in CPU memory
    slack: float = 0  # wasted because pinned buffers are rounded up to a power of two
    masters: float = 0  # the fp32 master weights: the part of `optimizer` that exists before the first step

    @property
    def device(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.gathered

    @property
    def host(self) -> float:
        return self.frozen_on_host + self.offloaded + self.tables + self.slack


def weigh(
    model: PreTrainedModel, config: PreTrainedConfig, options: BuildOptions, has_host: bool, replicas: int = 1
) -> Weights:
    """Calculate one rank's memory for weights, gradients and optimizer state.

    `model` is a compact skeleton (shapes without data), already split for one tensor-parallel rank. `config` is the
    checkpoint's unchanged config.
    """
    layers = layers_of(model)
    placed = device_parameters(model) if has_host and not loads_in_shares(options) else model.parameters()
    sizes: dict[Tensor, float] = {x: x.nbytes for x in placed}
    scales = mapped = 0.0
    # Weights that keep the file's dtype are views of the memory-mapped file, and then the whole file stays mapped.
    stays_mapped = not (has_host or quantisation(config) or options.shard == "full") and config.dtype in (
        model.dtype,
        None,
    )
    for module in map(model.get_submodule, quantised_names(model, config, options)):
        sizes[module.weight] = module.weight.numel() * (options.quant_bits or 0) / 8
        scales += packed_size(module, options) - sizes[module.weight]  # scales are never offloaded or sharded
        if stays_mapped:
            mapped += module.weight.nbytes
    if stays_mapped:
        mapped += _converted(model)
    frozen = [sum(sizes.get(x, 0) for x in layer.parameters() if not x.requires_grad) for layer in layers]
    offloads_weights = options.offload_weights and has_host and options.can_offload_weights
    frozen_on_host = sum(frozen) if offloads_weights else 0
    slack = 0.0
    if frozen_on_host and options.shard != "full":
        slack = sum(pack([int(sizes[x]) for y in layers for x in frozen_parameters(y)]).slabs) - frozen_on_host
    visiting = 2 * max(frozen) if frozen_on_host else 0

    projected = projected_names(model) if options.use_galore else set()
    exact = with_exact_state(model)
    gradients = optimizer = masters = update = 0.0
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        count = parameter.numel()
        gradients += 4 * count
        if parameter.element_size() < 4:
            optimizer, masters = optimizer + 4 * count, masters + 4 * count
        if name in projected:
            rows, rank = projected_shape(parameter, options.galore_rank)
            update = max(update, 4 * 5 * min(parameter.shape) ** 2)  # a square matrix, its eigenvectors and workspace
            count = rows * rank
            optimizer += 4 * (count + min(parameter.shape) * rank)  # GaLore's low-rank stand-in and its projection
        is_8bit = options.optim == "adamw_8bit" and count >= _LEAST_8BIT and name not in exact
        optimizer += count * (0 if options.optim == "sgd" else 2 * (1 + 4 / 256) if is_8bit else 8)
        if is_8bit and not has_host:  # a CPU takes the step on fp32 copies of the state
            update = max(update, 5 * 4 * count)
    whole = Weights(
        sum(sizes.values()) + scales - frozen_on_host + visiting, gradients, optimizer, frozen_on_host, update, mapped
    )._replace(tables=sum(x.nbytes for x in model.parameters() if x not in sizes), slack=slack, masters=masters)
    offloads = options.offload_optimizer and has_host
    if options.shard != "none":
        return _sharded(whole, sizes, layers, options, replicas, offloads)
    if offloads:
        trained = sum(x.numel() for x in sizes if x.requires_grad and x.element_size() == 4)
        return whole._replace(optimizer=0, masters=0, update=0, offloaded=optimizer + 4 * trained + gradients)
    return whole


def _converted(model: PreTrainedModel) -> int:
    """Return the bytes of weights that transformers must assemble while loading, such as experts stored one by one."""
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter)]
    targets = tuple(target for rule in rules for target in rule.target_patterns)
    return sum(x.nbytes for name, x in model.named_parameters() if name.replace(".base_layer", "").endswith(targets))


def _sharded(
    whole: Weights,
    sizes: dict[Tensor, float],
    layers: nn.ModuleList,
    options: BuildOptions,
    replicas: int,
    offloads: bool,
) -> Weights:
    """Return one rank's memory when FSDP2 shards `whole` among `replicas` ranks.

    A trained parameter's shard is also its fp32 master weight. The parameters outside the layers (`ends`: mainly the
    embedding and the head) form one FSDP unit, which stays gathered.
    """
    inner = set(layers.parameters())
    units: list[list[Any]] = [[x for x in sizes if x not in inner], *(list(layer.parameters()) for layer in layers)]
    is_full = options.shard == "full"
    ends, *each = [sum(sizes[x] for x in unit if x.requires_grad or is_full) for unit in units]
    ends_gradients, *gradients = [sum(4 * x.numel() for x in unit if x.requires_grad) for unit in units]
    frozen = sum(size for x, size in sizes.items() if is_full and not x.requires_grad)
    state = 0 if options.optim == "sgd" else 2 * whole.gradients
    shards = [size / replicas for size in (frozen + whole.gradients, whole.gradients, state)]
    # With --shard full, three layers' worth of weights are gathered at once: the current layer, the next layer, and the
    # buffer that the next is copied out of. Otherwise all layers are gathered, plus one buffer.
    # Gradients are copied into a buffer to be reduced. Two layers' reductions overlap, and the gradients of the
    # embedding and the head are reduced last.
    present = 3 * max(each) if is_full else sum(each) + max(each)
    during = present + 2 * max(gradients) + ends_gradients / 2
    gathered = ends + max(during, ends, ends_gradients * (1.5 + 1 / replicas))
    weights, own_gradients, optimizer = (0, 0, 0) if offloads else shards
    # FSDP2 pins a buffer for each shard, and one for each shard's gradient.
    pinned = [4 * x.numel() / replicas for x in sizes if x.requires_grad] * 2
    pinned += [size / replicas for x, size in sizes.items() if is_full and not x.requires_grad]
    gathers = 2 if is_full else 1
    moved = (gathers * sum(each) + ends + whole.gradients) * (1 - 1 / replicas)
    return whole._replace(
        weights=whole.weights - ends - sum(each) + weights,
        gradients=own_gradients,
        optimizer=optimizer,
        masters=0,
        gathered=gathered,
        offloaded=sum(shards) if offloads else 0,
        moved=moved,
        slack=whole.slack + (sum(map(power_of_two, pinned)) - sum(pinned) if offloads else 0),
    )
