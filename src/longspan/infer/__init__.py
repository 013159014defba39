"""`longspan infer`, `eval` and `export`.

Read `command.py`, `trained.py` (what a checkpoint is), `loaded.py` (on its devices) and `reply.py`. `model.py` is
`longspan.load`, which answers a `prompt.py`, and `job.py` is `infer` on top of it. `evaluation/` is `eval`. Both run
inside `session.py`. `export.py` merges an adapter, and `push.py` uploads.
"""
