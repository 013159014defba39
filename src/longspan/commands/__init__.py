"""The commands.

- `cli.py`: the `longspan` command line.
- `api.py`: each command as a Python function. The command line calls these functions.
- `data.py`, `plan.py`, `verify.py`, `infer.py`, `evaluate.py` and `export.py`: the work of one command each.
- `push.py`: the upload for `export --push_to_hub`.
- `load.py`: `longspan.load`, which `infer` uses too.

The training commands do their work in `longspan.train`.
"""
