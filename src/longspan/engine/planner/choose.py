"""The fastest settings that fit a call into the memory there is. `longspan plan` reports the same choice."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from longspan.engine.hf.structure import layers_of, sizes_of, text_config
from longspan.engine.offload.disk import offload_folder
from longspan.engine.offload.store import Shelves
from longspan.engine.planner.trace import Footprint, Subject, footprint, graph_size, rough_footprint
from longspan.engine.settings import PAGE, Settings, Wishes, larger_tile_sizes, tile_sizes
from longspan.errors import first_line

Found = TypeVar("Found")

_RETREATS = 0.8, 0.95  # of what a call that ran out of memory was planned to need


class Room(NamedTuple):
    """Bytes that one rank's call may use, with headroom already taken off. A CPU has no host apart from its device."""

    device: float
    host: float = 0
    disk: float = math.inf
    spare: float = 0  # how much of the device a call may fill for the sake of speed alone


class Need(NamedTuple):
    """Bytes that one rank's call uses, besides weights, their gradients and the optimizer."""

    tile: float
    kv: float
    positions: float
    stored: float  # on the device
    host: float
    disk: float
    graphs: float = 0  # of the layers that are not recomputed

    @property
    def device(self) -> float:
        return self.tile + self.kv + self.positions + self.stored + self.graphs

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
        most, layers = own if exact else _rounded_up(own), text_config(subject.model).num_hidden_layers
        asked = wishes.keep_layers if torch.is_grad_enabled() else 0

        def graphs(tile_size: int) -> float:
            """Bytes that one layer keeps."""
            size = min(tile_size, most)
            return own * (self._traced(graph_size, subject, size) or rough_footprint(subject, size).graph)

        if asked:
            kept = min(asked, layers)
            each = graphs(wishes.tile_size or tile_sizes(subject.model, subject.device_type)[0])
            each += _weights_held(subject, wishes)
            left = room._replace(device=room.device - kept * each)
            return _keeping(self._fitting(subject, tokens, wishes, left, most), kept, each)

        plain = None if exact else _plainly_fitting(subject, tokens, wishes, room, lambda x: bound(min(x, own)))
        choice = plain or self._fitting(subject, tokens, wishes, room, most)
        spare, is_one_tile = _spare(choice, subject, wishes, room, own), own <= choice.settings.tile_size
        if not spare or (is_one_tile and asked == 0):
            return choice
        if plain and is_one_tile and (whole := _keeping(plain, layers, own * bound(own).graph)).need.device <= spare:
            return whole
        choice = self._with_larger_tiles(choice, subject, tokens, wishes, spare, most)
        if asked == 0:
            return choice
        each = graphs(choice.settings.tile_size)
        kept = min(max(spare - choice.need.device, 0) / each, layers)
        return _keeping(choice, math.floor(kept) if own <= choice.settings.tile_size else kept, each)

    def more_frugal(self, subject: Subject, tokens: int, wishes: Wishes, room: Room) -> tuple[Room, Choice] | None:
        """After a call has run out of memory: a smaller room, and what is chosen in it. None if nothing needs less."""
        failed = self.choose(subject, tokens, wishes, room, exact=True).need.device
        for share in _RETREATS:
            smaller = room._replace(device=share * failed, spare=min(room.spare, share * failed))
            if (choice := self.choose(subject, tokens, wishes, smaller, exact=True)).need.device < 0.99 * failed:
                return smaller, choice
        return None

    def _with_larger_tiles(
        self, choice: Choice, subject: Subject, tokens: int, wishes: Wishes, spare: float, most: int
    ) -> Choice:
        """The largest that fit in `spare` bytes. They come before graphs, which take more and save less."""
        first = choice.settings.tile_size
        larger = [] if wishes.tile_size else larger_tile_sizes(first, subject.device_type)
        for size in [*(x for x in larger if x < 2 * -(-tokens // subject.grid.size)), first]:
            settings, each = replace(choice.settings, tile_size=size), self._footprint(subject, min(size, most))
            found = _choice(subject, tokens, wishes, Room(math.inf), settings, each)
            if found.need.device <= spare:
                break
        return found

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
            except (RuntimeError, TypeError, AttributeError, LookupError) as error:  # an adapter that reads its numbers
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


def _spare(choice: Choice, subject: Subject, wishes: Wishes, room: Room, own: int) -> float:
    """Bytes that the call may take for speed alone. Nothing, if it is short of memory or was asked to save some."""
    is_asked = wishes.offload in ("cpu", "disk") or wishes.keep_attention is False or wishes.offload_weights
    is_tight = choice.need.host or choice.need.disk or choice.settings.stream_kv or not choice.settings.keep_attention
    if is_asked or is_tight or _weights_held(subject, wishes):
        return 0
    if own <= choice.settings.tile_size and not subject.is_divided and subject.grid.size == 1:
        return room.device  # a short row, which the stock model would not recompute either
    return 0 if wishes.tile_size else min(room.spare, room.device)


def _weights_held(subject: Subject, wishes: Wishes) -> int:
    """Bytes of offloaded or ZeRO-3 weights that a layer's graph may keep on the device. FSDP2 frees its own."""
    parameters = layers_of(subject.model)[-1].parameters()
    moving = (x for x in parameters if hasattr(x, "ds_id") or (wishes.offload_weights and not x.requires_grad))
    return sum(getattr(x, "ds_numel", x.numel()) * x.element_size() for x in moving)


def _keeping(choice: Choice, layers: float, each: float) -> Choice:
    """With the graphs of so many `layers`, of `each` bytes."""
    need = choice.need._replace(graphs=layers * each if layers else 0)
    return choice._replace(settings=replace(choice.settings, keep_layers=layers), need=need)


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
