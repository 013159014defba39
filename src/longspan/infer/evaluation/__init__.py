"""`longspan eval`.

Start at `job.py`. It runs `tasks.py` (with `needle.py` and `scores.py`) on the rows of a file or of `held_out.py`, and
shows `results.py`.
"""
