"""Run quantised linear layers in tiles. bitsandbytes is optional, so its layers are recognised by class name."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longspan.engine.hf.formats import QuantisedTensor
from longspan.utils.swap import swapped

_BITS = {"Linear4bit": 4, "LinearNF4": 4, "LinearFP4": 4, "Linear8bitLt": 8}


def bits_of(module: nn.Module) -> int | None:
    kind = type(module)
    if kind is Sharded4bit:
        return 4
    return _BITS.get(kind.__name__) if kind.__module__.startswith("bitsandbytes.") else None


def is_misread(module: Any) -> bool:
    """Whether bitsandbytes would dequantise this 4-bit layer wrongly.

    On a CPU with AVX-512, bitsandbytes 0.50 assumes that every matrix row starts a new block of 64 numbers. If the
    width is not a multiple of 64, it uses the wrong scales.
    """
    is_on_cpu = bits_of(module) == 4 and type(module) is not Sharded4bit and module.weight.device.type == "cpu"
    return is_on_cpu and module.in_features % 64 > 0 and torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextmanager
def exact_quantised_layers(layer: nn.Module) -> Iterator[None]:
    """Inside this context, the layer's bitsandbytes modules give exact results and gradients in tiles.

    Without it, an 8-bit module's results would depend on the tile, and a 4-bit module could lose its gradients. Enter
    it after `fused_forwards`, which skips any module whose `forward` has already been replaced.
    """
    with ExitStack() as stack:
        for module in layer.modules():
            if bits_of(module) == 8 or is_misread(module):
                stack.enter_context(swapped(module, "forward", partial(dequantised_forward, module)))
            # Stop bitsandbytes from permanently repacking the weights, on some CPUs, into a form with no backward pass.
            elif bits_of(module):
                stack.enter_context(swapped(module, "support_avx512bf16_for_cpu", False))
        yield


def dequantised_forward(module: Any, x: Tensor) -> Tensor:
    """Multiply `x` by the module's dequantised weights, as bitsandbytes does to train 8-bit layers on a CPU.

    On a GPU, bitsandbytes would also round the input to 8 bits, except in columns where any token of the call has an
    outlier. A token's result would then depend on the other tokens in its tile.
    """
    return dequantised_linear(x, partial(dequantised, module), module.bias)


def dequantised(module: Any, dtype: torch.dtype) -> Tensor:
    """Return the dequantised weight matrix of a bitsandbytes layer."""
    if bits_of(module) == 4:
        return from_4_bits(module.weight.data, module.weight.quant_state).to(dtype)
    scales = module.state.SCB if module.weight.SCB is None else module.weight.SCB
    return module.weight.data.to(dtype).mul_(scales[:, None] / 127)


def from_4_bits(packed: Tensor, state: Any) -> Tensor:
    """Dequantise a 4-bit matrix. If its rows are not whole blocks, decode it as one long row (see `is_misread`)."""
    from bitsandbytes.functional import dequantize_4bit

    shape = torch.Size(state.shape)
    if not shape[-1] % state.blocksize:
        return dequantize_4bit(packed, state)
    with swapped(state, "shape", torch.Size([1, shape.numel()])):
        return dequantize_4bit(packed, state).view(shape)


def matrix_of(linear: Any, dtype: torch.dtype) -> Tensor:
    """Return the weight matrix of a plain or quantised linear layer, in `dtype`."""
    if isinstance(linear, PackedLinear | Sharded4bit | QuantisedLinear):
        return linear.matrix(dtype)
    return dequantised(linear, dtype) if bits_of(linear) else linear.weight.to(dtype)


def dequantised_linear(x: Tensor, weight: Callable[[torch.dtype], Tensor], bias: Tensor | None) -> Tensor:
    """Apply a frozen linear layer with the matrix `weight(dtype)`. To save memory, the backward pass rebuilds it."""
    product = _Dequantised.apply(x.flatten(0, -2), weight)
    product = product if bias is None else product.add_(bias)
    return product if x.ndim == 2 else product.unflatten(0, x.shape[:-1])


class _Dequantised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Callable[[torch.dtype], Tensor]) -> Tensor:
        ctx.weight = weight
        return x @ weight(x.dtype).t()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.weight(grad.dtype), None


class PackedLinear(nn.Linear):
    """Replaces a quantised layer when the planner traces memory. It makes the same allocations, but has no values."""

    def forward(self, x: Tensor) -> Tensor:
        return dequantised_linear(x, self.matrix, self.bias)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.weight.new_empty(self.out_features, self.in_features, dtype=dtype)


class QuantisedLinear(nn.Linear):
    """A linear layer stored as a `QuantisedTensor`. Reading `weight`, as DoRA and some layers do, dequantises it."""

    def __init__(self, tensor: QuantisedTensor, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = tensor.shape
        self.quantised: Any = nn.ModuleDict({"weight": tensor})
        self.register_parameter("bias", bias)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and name not in self._parameters:
            return self.quantised.weight.dequantise()
        return super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        return dequantised_linear(x, self.matrix, self.bias)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype)


class Sharded4bit(nn.Linear):
    """A 4-bit layer whose packed bytes are an ordinary parameter, which FSDP2 can shard.

    The bytes must be stored as uint8, and not viewed as floats. On a GPU, FSDP2 copies floats through fp32, which
    would change any bytes that happen to encode a NaN.
    """

    quant_state: Any  # bitsandbytes' scales, whole on every rank

    @classmethod
    def like(cls, linear: Any) -> "Sharded4bit":
        new, weight = cls(linear.in_features, linear.out_features, device="meta"), linear.weight
        new.weight = nn.Parameter(torch.empty(weight.numel() // 2, dtype=torch.uint8, device="meta"), False)
        new.bias = linear.bias
        return new

    def forward(self, x: Tensor) -> Tensor:
        return dequantised_linear(x, self.matrix, self.bias)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return from_4_bits(self.weight.data.unsqueeze(1), self.quant_state).to(dtype)
