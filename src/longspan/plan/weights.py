"""What a rank holds whatever the length: weights, gradients and the optimizer's state. By arithmetic on shapes."""

from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from longspan.engine.support import quantisation
from longspan.models.galore import projected_names, projected_shape
from longspan.models.quantise import packed_size, with_exact_state
from longspan.options.schema import SftOptions

_LEAST_8BIT = 4096  # bitsandbytes keeps the state of a smaller tensor in fp32


class Weights(NamedTuple):
    """Bytes."""

    weights: float  # on the device
    gradients: float
    optimizer: float  # with the fp32 masters
    parked: float  # on the host
    update: float  # for a moment, in the optimizer's step
    mapped: float  # on a CPU, the file's pages that were read to be quantised

    @property
    def device(self) -> float:
        return self.weights + self.gradients + self.optimizer


def weigh(model: PreTrainedModel, config: PreTrainedConfig, options: SftOptions, has_host: bool) -> Weights:
    """`model` is adapted, and not quantised. `config` is the checkpoint's own."""
    layers = model.base_model.layers
    sizes: dict[Tensor, float] = {x: x.nbytes for x in model.parameters()}
    skipped, scales, mapped = quantisation(config).get("llm_int8_skip_modules"), 0.0, 0.0
    # The other weights are views of the file if they keep its dtype, and then all of it stays mapped.
    stays_mapped = not has_host and not quantisation(config) and config.dtype in (model.dtype, None)
    for name, module in layers.named_modules(prefix=f"{model.base_model_prefix}.layers") if options.quant_bits else ():
        is_frozen = type(module) is nn.Linear and not module.weight.requires_grad
        if is_frozen and should_convert_module(name.removesuffix(".base_layer"), skipped):
            sizes[module.weight] = module.weight.numel() * (options.quant_bits or 0) / 8
            scales += packed_size(module, options) - sizes[module.weight]  # which are never parked
            mapped += module.weight.nbytes * stays_mapped
    frozen = [sum(sizes[x] for x in layer.parameters() if not x.requires_grad) for layer in layers]
    parked = sum(frozen) if options.offload_weights and has_host and options.engine == "tiled" else 0
    visiting = 2 * max(frozen) if parked else 0

    projected = projected_names(model) if options.use_galore else set()
    exact = with_exact_state(model)
    gradients = optimizer = update = 0.0
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        count = parameter.numel()
        gradients += 4 * count
        optimizer += 4 * count * (parameter.element_size() < 4)
        if name in projected:
            rows, rank = projected_shape(parameter, options.galore_rank)
            update = max(update, 4 * 5 * min(parameter.shape) ** 2)  # a square matrix, its eigenvectors and workspace
            count = rows * rank
            optimizer += 4 * (count + min(parameter.shape) * rank)  # the proxy and the basis
        is_8bit = options.optim == "adamw_8bit" and count >= _LEAST_8BIT and name not in exact
        optimizer += count * (0 if options.optim == "sgd" else 2 * (1 + 4 / 256) if is_8bit else 8)
        if is_8bit and not has_host:  # a CPU takes the step on fp32 copies of the state
            update = max(update, 5 * 4 * count)
    return Weights(sum(sizes.values()) + scales - parked + visiting, gradients, optimizer, parked, update, mapped)
