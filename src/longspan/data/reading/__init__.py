"""From a source's name to examples: tokens, plain text or a conversation.

`sources.py` finds the files, with `hub.py` and `code_base.py`, and `records.py` reads their records. `nested.py` makes
one record of each question on a document, and `layouts.py` says what a record means. It takes keys by the names in
`keys.py` out of `fields.py`, and refuses to leave out what matters. `choices.py` reads multiple-choice options,
`messages.py` turns, `beside.py` what stands beside them, `tools.py` schemas and calls, and `marks.py` masks and
weights. `columns.py` and `values.py` bring names and cells into one form.
"""
