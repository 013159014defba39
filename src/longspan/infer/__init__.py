"""`longspan infer`, `eval` and `export`.

Read `command.py`, `trained.py` (what a checkpoint is), `loaded.py` (on its devices) and `reply.py`. `job.py` is
`infer`. `evaluation.py` is `eval`: it runs `tasks.py` (with `needle.py` and `scores.py`) and shows `results.py`. Both
run inside `session.py`. `export.py` merges an adapter.
"""
