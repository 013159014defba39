"""The fastest settings that fit a call into the memory there is. `longspan plan` reports the same choice."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from longspan.engine.anatomy import sizes_of, text_config
from longspan.engine.disk import offload_folder
from longspan.engine.settings import PAGE, Settings, Wishes, tile_sizes
from longspan.engine.store import Shelves
from longspan.engine.trace import Footprint, Subject, footprint, graph_size, rough_footprint
from longspan.errors import first_line

Found = TypeVar("Found")


class Room(NamedTuple):
    """Bytes that one rank's call may use, with headroom already taken off. A CPU has no host apart from its device."""

    device: float
    host: float = 0
    disk: float = math.inf


class Need(NamedTuple):
    """Bytes that one rank's call uses, besides weights, their gradients and the optimizer."""

    tile: float
    kv: float
    positions: float
    stored: float  # on the device
    host: float
    disk: float

    @property
    def device(self) -> float:
        return self.tile + self.kv + self.positions + self.stored

    def fits(self, room: Room) -> bool:
        return self.device <= room.device + 1 and self.disk <= room.disk


class Choice(NamedTuple):
    settings: Settings
    need: Need
    footprint: Footprint


class Planner:
    """Remembers its traces, so only the first long call pays for one."""

    def __init__(self) -> None:
        self._traces: dict[object, Any] = {}

    def choose(self, subject: Subject, tokens: int, wishes: Wishes, room: Room, exact: bool = False) -> Choice:
        """For a call with `tokens` over all ranks. If nothing fits, the settings that come nearest.

        Unless `exact` is asked for, a call that plainly fits is not traced, and its need is an upper bound.
        """
        own = -(-tokens // subject.grid.size)
        bound = functools.cache(functools.partial(rough_footprint, subject))  # each walks through the whole model
        choice = None if exact else _plainly_fitting(subject, tokens, wishes, room, lambda x: bound(min(x, own)))
        choice = choice or self._fitting(subject, tokens, wishes, room, own if exact else _rounded_up(own))
        if not _may_keep_graphs(choice, subject, wishes, own):
            return choice

        def keeping(each: float) -> Choice:
            # A tile's need is one layer's graph, or else the logits, so on average half a graph is counted already.
            graphs = (text_config(subject.model).num_hidden_layers - 0.5) * own * each
            need = choice.need._replace(tile=choice.need.tile + graphs)
            return choice._replace(settings=replace(choice.settings, recompute=False), need=need)

        rough = keeping(bound(own).graph)
        if rough.need.fits(room) and not exact:
            return rough
        each = self._traced(graph_size, subject, own if exact else _rounded_up(own))
        kept = keeping(each) if each else rough
        return kept if kept.need.fits(room) else choice

    def _fitting(self, subject: Subject, tokens: int, wishes: Wishes, room: Room, most: int) -> Choice:
        """By traces, of tiles of at `most` so many tokens."""
        tried = []
        for alike in _choices(subject, tokens, wishes, room, lambda x: self._footprint(subject, min(x, most))):
            tried += alike
            # Of these, one that stays off the disk: computing attention again is quicker than a disk.
            if fitting := [choice for choice in alike if choice.need.fits(room)]:
                return next((choice for choice in fitting if not choice.need.disk), fitting[0])
            # Before paying for another trace: smaller tiles store as much, and need as much for all else.
            is_last = alike[0].settings.stream_kv or wishes.stream_kv is False or wishes.offload == "none"
            least = min(x.need.device - x.need.tile * 7 / 8 for x in alike)
            if any(x.need.device <= room.device + 1 for x in alike) or (is_last and least > room.device):
                break
        return min(tried, key=lambda choice: (max(choice.need.device - room.device, 0), choice.need.disk))

    def _footprint(self, subject: Subject, tile_size: int) -> Footprint:
        return self._traced(footprint, subject, tile_size) or rough_footprint(subject, tile_size)

    def _traced(self, measure: Callable[[Subject, int], Found], subject: Subject, tile_size: int) -> Found | None:
        model, device = subject.model, subject.device_type
        trained = tuple(x.requires_grad for x in model.parameters())
        key = measure.__name__, tile_size, subject[1:], model.dtype, trained, torch.is_autocast_enabled(device)
        if key not in self._traces:
            try:
                self._traces[key] = measure(subject, tile_size)
            except (RuntimeError, TypeError, AttributeError) as error:  # an adapter that reads its numbers
                warnings.warn(f"Cannot trace this model ({first_line(error)}); using a rough bound.", stacklevel=1)
                self._traces[key] = None
        return self._traces[key]


def _plainly_fitting(
    subject: Subject, tokens: int, wishes: Wishes, room: Room, bound_at: Callable[[int], Footprint]
) -> Choice | None:
    """The fastest settings of all, if even their upper bound fits in the tier that was asked for."""
    first = next(_choices(subject, tokens, wishes, room, bound_at))[0]
    spills = (first.need.host and wishes.offload != "cpu") or (first.need.disk and wishes.offload != "disk")
    return first if first.need.fits(room) and not spills else None


def _rounded_up(tokens: int) -> int:
    """A trace for each power of two serves all rows that are shorter than a tile."""
    return 1 << (tokens - 1).bit_length()


def _may_keep_graphs(choice: Choice, subject: Subject, wishes: Wishes, own: int) -> bool:
    """A call of one tile need not recompute. Its graphs would also keep weights that are meant to come and go."""
    is_asked = wishes.offload in ("cpu", "disk") or wishes.keep_attention is False or wishes.offload_weights
    is_tight = choice.need.host or choice.need.disk or choice.settings.stream_kv
    is_shared = subject.is_divided or subject.grid.size > 1  # ranks would have to agree on it
    is_ruled_out = is_asked or is_tight or is_shared or own > choice.settings.tile_size
    return torch.is_grad_enabled() and not is_ruled_out


def _choices(
    subject: Subject, tokens: int, wishes: Wishes, room: Room, footprint_at: Callable[[int], Footprint]
) -> Iterator[list[Choice]]:
    """All that the wishes allow, fastest first. Those in one list differ only in keeping attention's results."""
    sizes = [wishes.tile_size] if wishes.tile_size else tile_sizes(subject.model, subject.device_type)
    streams = [False, True][: 1 + (wishes.offload != "none")] if wishes.stream_kv is None else [wishes.stream_kv]
    keeps = [True, False] if wishes.keep_attention is None else [wishes.keep_attention]
    for size, stream in itertools.product(sizes, streams):
        each = footprint_at(size)
        yield [_choice(subject, tokens, wishes, room, Settings(size, keep, stream), each) for keep in keeps]


def _choice(subject: Subject, tokens: int, wishes: Wishes, room: Room, tried: Settings, each: Footprint) -> Choice:
    own, layers = -(-tokens // subject.grid.size), text_config(subject.model).num_hidden_layers
    trains = torch.is_grad_enabled()
    stored = own * (each.hidden + trains * layers * (each.hidden + tried.keep_attention * each.attention))
    kv, page = each.kv + trains * each.kv_gradients, min(tokens, tried.page_size(subject.grid.size) or tokens)
    streamed = (tokens - page) * kv
    # The tile's own page, and of streamed ones the one in use, the next, and the last on its way out.
    # The kernel also makes a block's dK and dV before they are added up, on a GPU at the width of the queries.
    heads, kv_heads, *_ = sizes_of(subject.model.config)
    wider = 1 if subject.device_type == "cpu" else heads / kv_heads
    kv_here = min(tokens, 4 * page) * kv + min(tokens, PAGE) * each.kv * wider
    fixed = each.working + kv_here + own * each.resident

    on_device = {"none": math.inf, "disk": 0, "cpu": 0 if room.host else None}.get(wishes.offload)
    on_device = max(room.device - fixed, 0) if on_device is None else on_device
    on_host = 0 if wishes.offload == "disk" else room.host
    here = min(stored + streamed, on_device)
    host = min(stored + streamed - here, on_host)
    need = Need(each.working, kv_here, own * each.resident, here, host, stored + streamed - here - host)
    # The last tier that is needed has no limit, so an estimate that is a little low sends nothing further down.
    shelves = Shelves()
    if need.disk:
        shelves = Shelves(on_device, on_host, offload_folder(wishes.offload_dir), min(streamed, host))
    elif need.host:
        shelves = Shelves(on_device, math.inf)
    return Choice(replace(tried, shelves=shelves, attn_impl=subject.attn_impl), need, each)
