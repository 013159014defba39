"""Tools to test and time a kernel: random inputs, a comparison with reference results, and a timer."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.attention.kernel import sum_dtype
from longspan.utils.devices import is_out_of_memory
from longspan.utils.errors import first_line

# The largest relative error allowed: several times the rounding error, but less than a faulty kernel's error.
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-10}
MARGIN = 0.95  # To be chosen over another, a kernel must take under 95% of its time. Smaller gains may be noise.


class Heads(NamedTuple):
    """The device, dtype and head shape, which together decide whether a kernel can run."""

    device: torch.device
    dtype: torch.dtype
    query_heads: int
    kv_heads: int
    dim: int


class Verdict(NamedTuple):
    problem: str | None  # None if the kernel passed; otherwise words that complete the sentence "The kernel ..."
    error: float = 0
    seconds: float = 0


def sample(heads: Heads, queries: int, keys: int) -> list[Tensor]:
    """Return a random output gradient, queries, keys and values, without touching the global random state."""
    generator = torch.Generator(heads.device).manual_seed(0)
    shapes = [(queries, heads.query_heads, heads.dim)] * 2 + [(keys, heads.kv_heads, heads.dim)] * 2
    return [torch.randn(shape, generator=generator, device=heads.device, dtype=heads.dtype) for shape in shapes]


def judge(
    run: Callable[[], Sequence[Tensor]],
    wanted: Sequence[Tensor],
    reference: str,
    dtype: torch.dtype,
    timed: bool = False,
) -> Verdict:
    """Check that `run()` returns `wanted`, within the tolerance for `dtype`, and optionally time it.

    `reference` names the source of `wanted`, for the message.
    """
    try:
        error = torch.stack([_distance(*pair) for pair in zip(run(), wanted, strict=True)]).max().item()
        if not error <= TOLERANCE[dtype]:
            return Verdict(f"differs from {reference} by {error:.1e}", error)
        return Verdict(None, error, seconds_of(run, wanted[0].device) if timed else 0)
    except Exception as fault:  # another package's kernel can raise any exception while it compiles
        if is_out_of_memory(fault):
            raise
        return Verdict(f"failed ({first_line(fault)})")


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
    """Time `run` twice and return the shorter time. Call `run` once beforehand, since its first call may compile."""
    times = []
    for _ in range(2):
        if device.type == "cuda":
            stream = torch.cuda.current_stream(device)
            began = stream.record_event(torch.cuda.Event(enable_timing=True))
            run()
            ended = stream.record_event(torch.cuda.Event(enable_timing=True))
            ended.synchronize()
            times.append(began.elapsed_time(ended) / 1000)
        else:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    return min(times)


def _distance(got: Tensor, want: Tensor) -> Tensor:
    wide = sum_dtype(want.dtype)
    difference = got.to(want.device, want.dtype) - want
    return (difference.norm(dtype=wide) / want.norm(dtype=wide)).nan_to_num(torch.inf)
