"""From a source's name to examples: tokens, plain text or a conversation.

Read `sources.py` (which files, with `hub.py`), `records.py` (their records) and `layouts.py` (what a record means).
`columns.py`, `messages.py` and `values.py` bring names, turns and cells into one form.
"""
