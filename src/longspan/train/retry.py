"""Repeats a step that ran out of memory, with a smaller memory budget.

This is needed because the memory plan can be wrong, and another program can take memory during the run.
"""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from longspan.dataset.sharing.calls import Call
from longspan.engine.planner.tower import VisualSizes
from longspan.engine.prepare import attach, causal_lm, engine_of
from longspan.engine.tiled.replay import RandomState
from longspan.sizing.report import describe_choice
from longspan.utils.devices import GIB, is_gpu_full, is_host_full
from longspan.utils.notices import notify

Result = TypeVar("Result")

_KEPT = 0.8


def retried(run: Callable[[], Result], model: Any, failed: Callable[[], Call]) -> Result:
    """Return `run()`. Whenever it runs out of memory, lower the engine's memory budget and call it again.

    `run` makes all the model calls of one step, and `failed()` gives the call that failed. Later steps keep the lower
    budget, but at least 80% of the old one: what a short row needed says nothing about a long row.
    """
    lm = causal_lm(model)
    usual = engine = engine_of(model)
    random_state = RandomState(lm.device)
    is_device_full = is_gpu_full if lm.device.type == "cuda" else is_host_full
    while True:
        try:
            result = run()
            break
        except Exception as error:
            if not (is_device_full(error) and engine.budget):
                raise
            visuals, tokens = VisualSizes.of(x for row in failed().documents for x in row.visuals), failed().computed
            spec = engine.spec(lm)._replace(visuals=visuals)
            if not (found := engine.planner.more_frugal(spec, tokens, engine.config, engine.budget)):
                raise
        # Clean up outside the `except` block, where the traceback would keep the failed call's tensors alive.
        budget, choice = found
        model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        engine = replace(engine, budget=budget)
        attach(model, engine)
        random_state.restore()
        notify(
            f"A batch of {tokens:,} tokens ran out of memory. Repeating the step within "
            f"{budget.device / GIB:.3g} GiB besides the weights: tiles of {choice.plan.tile_size}; "
            f"{describe_choice(choice)}."
        )
    if engine is not usual and engine.budget and usual.budget:
        device = max(engine.budget.device, _KEPT * usual.budget.device)
        spare = max(engine.budget.spare, _KEPT * usual.budget.spare)
        attach(model, replace(usual, budget=usual.budget._replace(device=device, spare=spare)))
    return result
