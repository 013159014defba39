"""The trade that `plan` shows between saved activations and arithmetic."""

import math
from typing import Any

from longspan.sizing.timing import Clock
from longspan.utils.devices import GIB


def other_trades(clock: Clock) -> list[dict[str, Any]]:
    """If the plan is short of memory, return saved activations and arithmetic for a few values of --keep_inputs.

    They are all layers, half of them, and about the fewest with which one more forward pass is enough.
    """
    estimator, (plan, memory, _) = clock.estimator, clock.choice
    if not (plan.limited or memory.disk):
        return []
    layers, found = estimator.blueprint.source.text.num_hidden_layers, []
    for count in sorted({layers, math.ceil(layers / 2), min(int(math.sqrt(2 * layers)), layers)}, reverse=True):
        other = estimator.with_options(keep_inputs=count, keep_layers=0, stream_kv=False)
        choice = other.within(clock.planned, math.inf, plan.tile_size).choice
        assert choice
        saved = choice.memory.stored + choice.memory.host + choice.memory.disk
        arithmetic = Clock(other, choice, clock.planned).arithmetic
        found.append({"keep_inputs": count, "saved_gib": saved / GIB, "arithmetic": arithmetic})
    return found
