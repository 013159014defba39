"""What a run will need, and whether it fits. The activations' part comes from the engine's own planner.

Read `command.py` and then `estimate.py`, which adds `weights.py` to the planner's figures and compares the sum with
`machine.py`. `advice.py` and `layouts.py` search for flags that fit, `limits.py` for the least memory and the longest
row, and `timing.py` estimates time from `rates.py`. `report.py`, `verdict.py` and `command_line.py` print.
`out_of_memory.py` is the advice for when a plan was wrong. `reference.py` sizes the reference model of `rlhf`.
"""
