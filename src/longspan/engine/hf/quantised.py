"""Quantised linear layers under the engine. bitsandbytes' own are known by name, since the package is optional."""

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
    """With AVX-512, bitsandbytes 0.50 takes each row of a 4-bit matrix to begin a block of 64, and so its scale."""
    is_on_cpu = bits_of(module) == 4 and type(module) is not Sharded4bit and module.weight.device.type == "cpu"
    return is_on_cpu and module.in_features % 64 > 0 and torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextmanager
def exact_quantised_layers(layer: nn.Module) -> Iterator[None]:
    """Without this, tiles would change an 8-bit layer's results, and a 4-bit one could lose its gradients.

    Enter it after `fused_forwards`, which leaves alone any module whose `forward` has been replaced.
    """
    with ExitStack() as stack:
        for module in layer.modules():
            if bits_of(module) == 8 or is_misread(module):
                stack.enter_context(swapped(module, "forward", partial(dequantised_forward, module)))
            elif bits_of(module):  # on some CPUs it would repack its weights, for good, into a form without gradients
                stack.enter_context(swapped(module, "support_avx512bf16_for_cpu", False))
        yield


def dequantised_forward(module: Any, x: Tensor) -> Tensor:
    """The product with the dequantised weights, as bitsandbytes itself trains 8-bit layers on a CPU.

    On a GPU it would also round the input to 8 bits, except for columns with an outlier in any token of the call.
    A token's result would then depend on its tile.
    """
    return dequantised_linear(x, partial(dequantised, module), module.bias)


def dequantised(module: Any, dtype: torch.dtype) -> Tensor:
    """The matrix that one of bitsandbytes' layers computes with."""
    if bits_of(module) == 4:
        return _from_4_bits(module.weight.data, module.weight.quant_state).to(dtype)
    scales = module.state.SCB if module.weight.SCB is None else module.weight.SCB
    return module.weight.data.to(dtype).mul_(scales[:, None] / 127)


def _from_4_bits(packed: Tensor, state: Any) -> Tensor:
    """Rows that are not whole blocks are read as one long row. See `is_misread`."""
    from bitsandbytes.functional import dequantize_4bit

    shape = torch.Size(state.shape)
    if not shape[-1] % state.blocksize:
        return dequantize_4bit(packed, state)
    with swapped(state, "shape", torch.Size([1, shape.numel()])):
        return dequantize_4bit(packed, state).view(shape)


def matrix_of(linear: Any, dtype: torch.dtype) -> Tensor:
    """The matrix of a linear layer of any kind."""
    if isinstance(linear, PackedLinear | Sharded4bit | QuantisedLinear):
        return linear.matrix(dtype)
    return dequantised(linear, dtype) if bits_of(linear) else linear.weight.to(dtype)


def dequantised_linear(x: Tensor, weight: Callable[[torch.dtype], Tensor], bias: Tensor | None) -> Tensor:
    """`weight` makes the frozen matrix in a dtype. It is made again for the backward pass, and never kept."""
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
    """Stands for a quantised layer in a trace: it allocates what one does, and holds no numbers."""

    def forward(self, x: Tensor) -> Tensor:
        return dequantised_linear(x, self.matrix, self.bias)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.weight.new_empty(self.out_features, self.in_features, dtype=dtype)


class QuantisedLinear(nn.Linear):
    """Its matrix is a `QuantisedTensor`. Whoever reads `weight`, as DoRA and some layers do, gets it dequantised."""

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

    They must not pose as floats: on a GPU it copies those through fp32, which changes any bytes that spell a NaN.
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
        return _from_4_bits(self.weight.data.unsqueeze(1), self.quant_state).to(dtype)
