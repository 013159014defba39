"""Estimates of the memory and time that a run needs, and whether it fits. `commands/plan.py` is the main caller.

Start with `estimate.py`. It adds the weights and optimizer state (`weights.py`) to the activations, which come from the
engine's planner, and compares the sum with the available memory (`machine.py`).

`advice.py` finds flags that make a run fit, and `layouts.py` finds the fastest layout on several GPUs. `limits.py`
finds the least memory for a row, and the longest row that fits. `timing.py` estimates time from the speeds in
`rates.py`, and `trade.py` the cost of holding fewer inputs. `reference.py` checks the reference model of `rlhf`.

`report.py` and `verdict.py` write the text of a plan. `out_of_memory.py` gives advice when a run
runs out of memory anyway.
"""
