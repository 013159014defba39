"""`longspan sft` and `rlhf`: the loop, and what it writes and shows.

Read `run.py` (the way in), `job.py` (one rank's part), `setup.py` (all that is decided before weights load) and
`loop.py`. The loop minimises one of `objectives/`, updates through `optim/`, saves through `checkpoint_manager.py` into
`checkpoints/` when `cadence.py` says so, and after running out of memory goes through `retry.py`. `summary.py` opens a
run and `ending.py` closes it; `display.py`, `logs.py`, `event_log.py` and `reporting/` follow it, through `events.py`.
"""
