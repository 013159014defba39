"""From files to rows of tokens and labels, and from rows to the batches of each step.

Start at `dataset.py`. It gets examples from `reading/`, which reads the files of `sources/` through `formats/`.
`tokenise.py` runs `encode.py` over them (with `templates/`, `tokens.py`, `oversize.py` and `truncate.py`) into
`cache.py`. `rows.py` reads each `row.py` back, `mix.py` repeats and mixes them, `validation/` holds some out, and
`batches.py` makes the steps. `sharing/` finds the rows that begin alike. `questions.py` reads the same sources as
prompts. `given.py` takes rows from Python. `preference/` reads the rows of `rlhf`. `command.py` and `show.py` display
rows.
"""
