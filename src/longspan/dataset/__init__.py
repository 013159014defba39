"""Turns data files into rows of tokens and labels, and rows into the batches of each step.

A source is one entry of `--dataset`. A record is one JSON object or table row in its files. An example is what a record
means: tokens, plain text or a conversation. A row is a tokenised example.

Start at `load.py`. It finds the files (`sources/`), parses them into records (`formats/`) and reads the examples
(`reading/`). PDF, Word, HTML and workbooks pass through `converters/`. `tokenise.py` runs `encode.py` over the examples
and writes the rows to the token cache (`cache.py`, `token_file.py`, `cache_folder.py`). Encoding uses `templates/`,
`tokens.py`, `oversize.py`, `fit.py`, `truncate.py` and `code_rows.py`. `row_format.py` has the steps that an objective
can override. `visuals/` handles images and videos.

`rows.py` reads the cached rows back, `mix.py` repeats and mixes them, `validation/` holds some out, and `batches.py`
assigns them to steps. `sharing/` finds rows with a common prefix. `questions.py` reads the same sources as prompts for
inference. `given.py` accepts rows as Python objects, and `show.py` displays rows.
"""
