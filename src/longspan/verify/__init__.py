"""`longspan verify`: the engine against the stock model, on the user's own weights, device and layout.

Read `command.py`, then `job.py`, which compares the results of the two `passes.py`.
"""
