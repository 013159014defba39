"""Run blocks of round sizes on cuDNN, and all other blocks on a second kernel.

cuDNN is the fastest kernel on some GPUs, but takes about a second to build a plan for each new shape. So it gets only
round blocks: the number of queries is a multiple of 1,024, and the number of keys is a power of two. Such blocks make
up most of a long row, and have at most 96 shapes for any data.
"""

from functools import partial

from torch import Tensor
from torch.nn.functional import pad

from longspan.attention.check import MARGIN, Heads, judge, sample, seconds_of
from longspan.attention.kernel import Causal, Kernel, Runs
from longspan.utils.notices import notify

UNIT = 1024


class RoundShapes(Kernel):
    """A kernel that sends round blocks to `cudnn` and all others to `other`.

    cuDNN's results are checked against `other` when a shape is first needed, so no plan is built only for a check. If
    `race` is true, both are also timed, and cuDNN gets only the shapes on which it is faster.
    """

    def __init__(self, cudnn: Kernel, other: Kernel, race: bool = False) -> None:
        self._cudnn, self._other, self._race = cudnn, other, race
        self.name = f"{cudnn.name} + {other.name}"
        self.takes_runs, self.block_size = other.takes_runs, other.block_size
        self._chosen: dict[tuple[object, ...], bool] = {}  # for each pass and block shape, whether cuDNN runs it
        self._given_up: set[str] = set()  # the passes ("forward", "backward") in which cuDNN gets no new shapes

    def query_blocks(self, count: int, most: int) -> list[int]:
        *whole, last = super().query_blocks(count, most)
        if self._is_unused or last < UNIT or padded_size(last):
            return [*whole, last]
        return [*whole, last - last % UNIT, last % UNIT]

    def key_blocks(self, count: int, queries: int) -> list[int]:
        sizes = []
        while count >= UNIT and padded_size(queries) and not self._is_unused:
            sizes.append(min(self.block_size, 1 << (count.bit_length() - 1)))
            count -= sizes[-1]
        return sizes + super().key_blocks(count, queries)

    def wants_alone(self, queries: int) -> bool:
        return queries >= 2 * UNIT and not self._is_unused

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float) -> tuple[Tensor, Tensor]:
        if not (size := self._round_size("forward", q, k, causal, scale)):
            return self._other.forward(q, k, v, causal, scale)
        keys = size if causal else len(k)
        out, lse = self._cudnn.forward(_padded(q, size), _padded(k, keys), _padded(v, keys), causal, scale)
        return out[: len(q)], lse[: len(q)]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: Causal, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not (size := self._round_size("backward", q, k, causal, scale)):
            return self._other.backward(grad, q, k, v, out, lse, causal, scale)
        keys = size if causal else len(k)
        grad, queries, out, lse = (_padded(x, size) for x in (grad, q, out, lse))
        dq, dk, dv = self._cudnn.backward(grad, queries, _padded(k, keys), _padded(v, keys), out, lse, causal, scale)
        return dq[: len(q)], dk[: len(k)], dv[: len(k)]

    @property
    def _is_unused(self) -> bool:
        return len(self._given_up) == 2

    def _round_size(self, direction: str, q: Tensor, k: Tensor, causal: Causal, scale: float) -> int | None:
        """Return the padded number of queries if cuDNN should run this block, and None otherwise."""
        size = padded_size(len(q))
        if not size or isinstance(causal, Runs) or not (causal or (len(k) >= UNIT and len(k).bit_count() == 1)):
            return None
        heads, keys = Heads(q.device, q.dtype, q.shape[1], *k.shape[1:]), size if causal else len(k)
        shape = direction, heads, size, keys, causal
        if shape not in self._chosen and direction not in self._given_up:
            self._chosen[shape] = self._try(*shape, scale)
        return size if self._chosen.get(shape) else None

    def _try(self, direction: str, heads: Heads, queries: int, keys: int, causal: bool, scale: float) -> bool:
        grad, q, k, v = sample(heads, queries, keys)
        tensors = [q, k, v] if direction == "forward" else [grad, q, k, v, *self._other.forward(q, k, v, causal, scale)]
        cudnn, other = (partial(getattr(x, direction), *tensors, causal, scale) for x in (self._cudnn, self._other))
        verdict = judge(cudnn, other(), f"the {self._other.name} kernel", heads.dtype, timed=self._race)
        if verdict.problem:
            notify(
                f"The {self._cudnn.name} attention kernel {verdict.problem} on {queries} queries and {keys} keys; "
                f"only the {self._other.name} kernel is used from now on."
            )
            self._given_up, self._chosen = {"forward", "backward"}, {}
            return False
        if self._race and verdict.seconds >= MARGIN * seconds_of(other, heads.device):
            if min(queries, keys) >= 4 * UNIT:  # the time of a smaller block is mostly launch overhead
                self._given_up.add(direction)
            return False
        return True


def padded_size(queries: int) -> int | None:
    """Round `queries` up to a multiple of 1,024. Return None if a second call for the remainder would be cheaper."""
    rest, missing = queries % UNIT, -queries % UNIT
    if not rest or (rest >= UNIT // 8 and missing <= queries // 4):
        return queries + missing
    return None


def _padded(x: Tensor, rows: int) -> Tensor:
    """Pad `x` with zeros to `rows` tokens, and make it contiguous, since a cuDNN plan fits only one set of strides.

    Padding changes no result: padded queries have zero gradient, and no real query sees a padded key.
    """
    return x.contiguous() if len(x) == rows else pad(x, (0, 0) * (x.ndim - 1) + (0, rows - len(x))).contiguous()
