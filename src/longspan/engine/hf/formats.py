"""Frozen matrices that are stored in NF4, block FP8 or MXFP4, and dequantised when they are needed.

A `Format` works on a stack of matrices, such as a layer's experts. Each matrix has its own scales, so it can be
dequantised without the others.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from longspan.utils.devices import upload
from longspan.utils.swap import swapped

Parts = Mapping[str, Tensor]  # the stored parts, such as "codes" and "scales", each as [matrices, bytes]


class Format:
    # The most elements to decode in one call. bitsandbytes' CUDA kernels count elements in an int32.
    most_numbers: ClassVar[int] = 2**30

    def sizes(self, rows: int, columns: int) -> dict[str, int]:
        """Return the size in bytes of each stored part (codes, scales and so on) of one matrix."""
        raise NotImplementedError

    def decode(self, parts: Parts, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """Dequantise `parts` to a contiguous [matrices, ...] tensor, still in the stored layout. See `view`."""
        raise NotImplementedError

    def view(self, decoded: Tensor, rows: int, columns: int) -> Tensor:
        """View the result of `decode` as [matrices, rows, columns]."""
        raise NotImplementedError


@dataclass(frozen=True)
class Bnb4bit(Format):
    """bitsandbytes' 4-bit format, with one scale per 64 numbers.

    If `is_nested`, the scales are quantised too, with one second-level scale per 256 of them.
    """

    quant_type: str
    is_nested: bool
    block: ClassVar[int] = 64
    nested_block: ClassVar[int] = 256

    def sizes(self, rows: int, columns: int) -> dict[str, int]:
        blocks = math.ceil(rows * columns / self.block)
        if not self.is_nested:
            return {"codes": blocks * self.block // 2, "scales": 4 * blocks}
        nested = {"nested_scales": 4 * math.ceil(blocks / self.nested_block), "offset": 4, "levels": 4 * 256}
        return {"codes": blocks * self.block // 2, "scales": blocks, **nested}

    def encode(self, matrix: Tensor) -> dict[str, Tensor]:
        from bitsandbytes.functional import quantize_4bit

        numbers = nn.functional.pad(matrix.flatten(), (0, -matrix.numel() % self.block))
        codes, state = quantize_4bit(
            numbers, blocksize=self.block, compress_statistics=self.is_nested, quant_type=self.quant_type
        )
        parts = {"codes": codes, "scales": state.absmax}
        if self.is_nested:
            parts |= {"nested_scales": state.state2.absmax, "offset": state.offset, "levels": state.state2.code}
        return parts

    def decode(self, parts: Parts, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        codes, scales = parts["codes"], self._scales(parts)
        shape = torch.Size([len(codes), 2 * codes.shape[1]])
        if isinstance(codes, FakeTensor):  # `longspan plan` uses fake tensors, and must work without bitsandbytes
            return codes.new_empty(shape, dtype=dtype)
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState(scales.flatten(), shape, blocksize=self.block, quant_type=self.quant_type, dtype=dtype)
        return dequantize_4bit(codes.view(-1, 1), state)

    def view(self, decoded: Tensor, rows: int, columns: int) -> Tensor:
        return decoded[:, : rows * columns].unflatten(1, (rows, columns))

    def _scales(self, parts: Parts) -> Tensor:
        if not self.is_nested:
            return parts["scales"].view(torch.float32)
        levels, nested, offset = (parts[name].view(torch.float32) for name in ("levels", "nested_scales", "offset"))
        scales = levels.gather(1, parts["scales"].long())
        return scales.mul_(nested.repeat_interleave(self.nested_block, 1)[:, : scales.shape[1]]).add_(offset)


@dataclass(frozen=True)
class BlockFp8(Format):
    """FP8 (E4M3) numbers, with an fp32 scale for each block. The matrix is padded with zeros to whole blocks."""

    block: tuple[int, int]
    most_numbers: ClassVar[int] = 2**27  # lower, because a CPU makes an fp32 copy to apply the scales

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        return math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1])

    def sizes(self, rows: int, columns: int) -> dict[str, int]:
        blocks = math.prod(self.grid(rows, columns))
        return {"codes": blocks * math.prod(self.block), "scales": 4 * blocks}

    def parts(self, numbers: Tensor, scales: Tensor) -> dict[str, Tensor]:
        """Convert a checkpoint's FP8 numbers and scales to this format's stored parts."""
        rows, columns = numbers.shape[-2:]
        filling = (0, -columns % self.block[1], 0, -rows % self.block[0])
        scales = _power_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
        return {"codes": nn.functional.pad(numbers.view(torch.uint8), filling), "scales": scales}

    def decode(self, parts: Parts, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        (down, across), (height, width) = self.grid(rows, columns), self.block
        # The cast is exact, and the product is formed in fp32 and rounded once.
        numbers = parts["codes"].view(torch.float8_e4m3fn).to(dtype).view(-1, down, height, across, width)
        numbers.mul_(parts["scales"].view(torch.float32).view(-1, down, 1, across, 1))
        return numbers.view(-1, down * height, across * width)

    def view(self, decoded: Tensor, rows: int, columns: int) -> Tensor:
        return decoded[:, :rows, :columns]


@dataclass(frozen=True)
class Mxfp4(Format):
    """4-bit (E2M1) numbers, with a power-of-two scale for every 32.

    Each byte holds two numbers, the first in its low four bits. Matrices are stored transposed.
    """

    block: ClassVar[int] = 32
    most_numbers: ClassVar[int] = 2**26  # lower, because the lookup indices take as much memory as the result

    def sizes(self, rows: int, columns: int) -> dict[str, int]:
        return {"codes": rows * columns // 2, "scales": rows * columns // self.block}

    def decode(self, parts: Parts, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=dtype, device="cpu")
        levels, codes = torch.cat([magnitudes, -magnitudes]), parts["codes"]
        pairs = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1)  # the two numbers for each byte value
        numbers = nn.functional.embedding(codes.int(), upload(pairs, codes.device)).view(-1, self.block)
        return numbers.mul_(_power_of_two(parts["scales"]).view(-1, 1)).view(-1, columns, rows)

    def view(self, decoded: Tensor, rows: int, columns: int) -> Tensor:
        return decoded.transpose(1, 2)


def _power_of_two(exponents: Tensor) -> Tensor:
    """Decode E8M0 scales to fp32, by moving each byte into the exponent field of an fp32 number.

    Byte 0 means 2**-127, which is subnormal in fp32. The clamp produces that value.
    """
    return (exponents.int() * 2**23).clamp_(min=2**22).view(torch.float32)


def flat_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)


class QuantisedTensor(nn.Module):
    """A quantised matrix or stack of matrices, kept in flat uint8 parameters that can be offloaded or sharded."""

    _held: list[Tensor] | None = None

    def __init__(self, like: Tensor, kind: Format) -> None:
        """Take the shape and dtype of `like`. Until it is loaded, each part is a placeholder that uses one byte."""
        super().__init__()
        self.shape, self.dtype, self.kind = like.shape, like.dtype, kind
        self.count = like.shape[:-2].numel()
        for name, size in kind.sizes(*like.shape[-2:]).items():
            part = torch.zeros((), dtype=torch.uint8, device=like.device).expand(self.count * size)
            self.register_parameter(name, nn.Parameter(part, False))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def is_held(self) -> bool:
        return self._held is not None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside this context, `dequantise` computes its result once and then reuses it."""
        with swapped(self, "_held", []):
            yield

    def dequantise(self, chosen: Tensor | None = None) -> Tensor:
        """Return the dequantised tensor. If `chosen` lists some matrices' indices, the others may be uninitialised."""
        parts = {name: x.data.view(self.count, -1) for name, x in self.named_parameters()}
        if self._held is None:
            return self._decode(parts, chosen)
        if not self._held:
            self._held.append(self._decode(parts))
        return self._held[0]

    def _decode(self, parts: Parts, chosen: Tensor | None = None) -> Tensor:
        if chosen is None:
            return decode(self.kind, parts, self.shape, self.dtype)
        rows, columns = self.shape[-2:]
        some = self.kind.decode({name: x[chosen] for name, x in parts.items()}, rows, columns, self.dtype)
        return self.kind.view(some.new_empty(self.count, *some.shape[1:]).index_copy_(0, chosen, some), rows, columns)


def decode(kind: Format, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Dequantise `parts` to a matrix or stack of `shape`, a few matrices at a time."""
    count, (rows, columns) = shape[:-2].numel(), shape[-2:]
    step = max(1, kind.most_numbers // (rows * columns))

    def run_from(start: int) -> Tensor:
        return kind.decode({name: x[start : start + step] for name, x in parts.items()}, rows, columns, dtype)

    decoded = run_from(0)
    if step < count:
        first, decoded = decoded, decoded.new_empty(count, *decoded.shape[1:])
        decoded[:step] = first
        del first
        for start in range(step, count, step):
            decoded[start : start + step] = run_from(start)
    stack = kind.view(decoded, rows, columns)
    return stack if len(shape) == 3 else stack[0]
