"""Which layers' inputs a call holds, and when it makes the others again (`keep_inputs`).

The backward pass needs each layer's input, last to first. If only some are held, it reruns the layers above the nearest
held input to get the rest. With room for 2 inputs, 5 layers go like this (E is the embedding, whose input is the ids):

    forward     E  0  1  2  3  4     holds the inputs of layers 2 and 4
    backward    4
    rerun                2           holds the input of layer 3
    backward    3  2
    rerun       E  0                 holds the inputs of layers 0 and 1
    backward    1  0

Attention's outputs compete for the same room. A layer whose outputs are held computes no attention, in a rerun or in
its backward pass. Dynamic programming finds the cheapest order, taking all layers to be alike.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

EMBEDDING = -1  # the embedding's place among the layers' indices
STEPS = 4  # room is counted in quarters of one layer's input


class Limit(NamedTuple):
    """The two figures from which a schedule follows. Ranks that work together agree on them."""

    room: float  # for inputs and attention's outputs together, counted in inputs
    attention_cost: float  # the arithmetic of an average layer's attention, if the rest of the layer costs 1


class Sweep(NamedTuple):
    """A forward pass through consecutive layers."""

    layers: range
    held: frozenset[int]  # the layers whose inputs stay in the store. The head counts as the layer after the last
    keeps_attention: frozenset[int]  # the layers that put attention's outputs in the store during this sweep


@dataclass(frozen=True)
class Schedule:
    forward: Sweep
    reruns: Mapping[int, Sweep] = field(default_factory=dict)  # by the layer whose backward pass comes next
    limit: Limit | None = None

    @classmethod
    def unlimited(cls, layers: int, keep_attention: bool) -> "Schedule":
        attending = range(layers if keep_attention else 0)
        return cls(Sweep(range(EMBEDDING, layers), frozenset(range(layers + 1)), frozenset(attending)))

    @property
    def layers(self) -> range:
        return range(self.forward.layers.stop)

    @functools.cached_property
    def rerun_counts(self) -> Counter[int]:
        """How often each layer is rerun."""
        return Counter(x for sweep in self.reruns.values() for x in sweep.layers if x != EMBEDDING)

    @property
    def extra_passes(self) -> float:
        """All reruns together, as a number of forward passes through the model."""
        return self.rerun_counts.total() / len(self.layers)

    @functools.cached_property
    def attention_counts(self) -> Counter[int]:
        """How often each layer computes attention's outputs again, in reruns and in its backward pass."""
        counts, missing = Counter[int](), set(self.layers) - self.forward.keeps_attention
        for depth in reversed(self.layers):
            if sweep := self.reruns.get(depth):
                counts.update(missing.intersection(sweep.layers))
                missing -= sweep.keeps_attention
            counts[depth] += depth in missing
        return counts

    def cost(self, attention_cost: float) -> float:
        """The arithmetic of all reruns and of recomputed attention, in forward passes. See `Limit` for the argument."""
        attention_passes = self.attention_counts.total() / len(self.layers)
        return (self.extra_passes + attention_cost * attention_passes) / (1 + attention_cost)

    @functools.cached_property
    def most_inputs(self) -> int:
        """The most layers whose inputs are held at once."""
        nothing = [0.0] * len(self.layers)
        return int(self.peak(1, nothing, nothing)) - 1

    def peak(self, hidden: float, carried: Sequence[float], attention: Sequence[float]) -> float:
        """The most that the store holds, given the size of an input and of each layer's other tensors.

        `carried` are recurrent states and selected keys. One more input's size is counted for the gradient.
        """
        inputs, sides, outputs, most = set[int](), set[int](), set[int](), 0.0
        for sweep, depth in [(self.forward, None), *((self.reruns.get(x), x) for x in reversed(self.layers))]:
            if sweep:
                inputs |= sweep.held & set(self.layers)
                sides |= {x for x in sweep.layers if x + 1 in sweep.held and x != EMBEDDING}
                outputs |= sweep.keeps_attention
                passing = max((carried[x] for x in sweep.layers if x not in sides and x != EMBEDDING), default=0)
                others = passing + sum(carried[x] for x in sides) + sum(attention[x] for x in outputs)
                most = max(most, (len(inputs) + 1) * hidden + others)
            inputs, sides, outputs = inputs - {depth}, sides - {depth}, outputs - {depth}
        return most

    def next_layer(self, depth: int) -> int:
        """The layer that runs after the backward pass of layer `depth`."""
        sweep = self.reruns.get(depth - 1)
        return max(sweep.layers.start, 0) if sweep and sweep.layers.stop else depth - 1


@functools.lru_cache(64)
def cheapest(layers: int, limit: Limit, attention_size: float, keep_attention: bool | None, graphs: int) -> Schedule:
    """The schedule with the least arithmetic within `limit`.

    `attention_size` is the size of an average layer's attention outputs, counted in inputs. With `keep_attention` True
    they are all held, outside the room, and with False none are. The last `graphs` layers keep their autograd graphs,
    which hold their inputs and attention's outputs outside the room too.
    """
    stop = layers - graphs
    size = {True: 0, False: math.inf, None: attention_size}[keep_attention]
    costs = _costs(stop + 1, size, limit.attention_cost)
    room = min(int((limit.room + 1) * STEPS), costs.most_room)  # the ids need no room, but the table gives them some

    def sweep_of(parts: Sequence[_Part], end: int, more: frozenset[int] = frozenset()) -> Sweep:
        kept = {x for part in parts if part.keeps_attention for x in part.layers}
        held = {part.layers.start for part in parts}
        return Sweep(range(parts[0].layers.start, end), frozenset(held | more), frozenset(kept - {EMBEDDING}))

    waiting = list(costs.divide(_Part(range(EMBEDDING, stop), room, bool(keep_attention))))
    last = waiting[-1]
    forward = sweep_of(waiting, layers, frozenset(range(stop, layers + 1)))
    # The forward pass runs the last part's layer anyway, so keeping its attention's outputs costs no arithmetic.
    free = [stop - 1] if last.room >= STEPS + costs.size_of(1) else []
    outside = {True: range(layers), False: range(0), None: range(stop, layers)}[keep_attention]
    kept = {*forward.keeps_attention, *free, *outside}
    forward, reruns = forward._replace(keeps_attention=frozenset(kept.intersection(range(layers)))), {}
    while waiting:
        if len((part := waiting.pop()).layers) > 1:
            waiting += (parts := list(costs.divide(part)))
            reruns[part.layers[-1]] = sweep_of(parts, part.layers[-1])
    return Schedule(forward, reruns, limit)


class _Part(NamedTuple):
    """Consecutive layers that wait for their backward pass. Only the first one's input is held."""

    layers: range
    room: int  # in steps, for all that these layers hold
    has_attention: bool  # whether their attention's outputs are held
    keeps_attention: bool = False  # whether those were stored by the sweep that made this part


class _Costs:
    """The least arithmetic with which a part is backpropagated, beyond what unlimited room would need."""

    def __init__(self, layers: int, attention_size: float, attention_cost: float) -> None:
        self._size, self._cost = attention_size, attention_cost
        self.most_room = STEPS * layers + int(0 if math.isinf(attention_size) else self.size_of(layers))
        self._rooms = np.arange(self.most_room + 1)
        self._table = np.full((2, layers + 1, len(self._rooms)), np.inf)  # [has attention, layers, room]
        self._table[0, 1, self._rooms >= STEPS] = attention_cost
        self._table[1, 1, self._rooms >= STEPS + self.size_of(1)] = 0
        for count in range(2, layers + 1):
            for has_attention in (True, False):
                self._table[int(has_attention), count] = self._ways(count, has_attention, self._rooms).min((0, 1))

    def size_of(self, layers: int) -> float:
        """The steps of room that so many layers' attention outputs take."""
        return float(np.ceil(layers * self._size * STEPS))

    def divide(self, part: _Part) -> Iterator[_Part]:
        """Yield the parts that one sweep through `part` leaves behind. The last has one layer."""
        layers, room, has_attention, _ = part
        while len(layers) > 1:
            ways = self._ways(len(layers), has_attention, np.array([room]))
            holds, index, _ = map(int, np.unravel_index(ways.argmin(), ways.shape))
            yield _Part(layers[: index + 1], room, bool(holds), holds > has_attention)
            layers, room = layers[index + 1 :], room - STEPS - int(self.size_of(index + 1) if holds else 0)
        yield _Part(layers, room, has_attention)

    def _ways(self, count: int, has_attention: bool, rooms: NDArray[np.int64]) -> NDArray[np.float64]:
        """The cost of each way to begin: run some layers, and hold the next input.

        The result is [whether those layers' attention outputs are held, how many layers less 1, room].
        """
        ways, run = np.full((2, count - 1, len(rooms)), np.inf), np.arange(1, count)[:, None]
        for holds in range(has_attention, 1 if math.isinf(self._size) else 2):
            taken = STEPS + (np.ceil(run * self._size * STEPS).astype(int) if holds else 0)
            later = self._table[int(has_attention), count - run, np.maximum(rooms - taken, 0)]
            ways[holds] = run * (1 if has_attention else 1 + self._cost) + later + self._table[holds, run, rooms]
        return ways


_costs = functools.lru_cache(8)(_Costs)
