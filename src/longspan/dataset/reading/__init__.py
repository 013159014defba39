"""From a source's files to examples: tokens, plain text or a conversation.

`records.py` reads the records. `nested.py` makes one record of each question on a document, and `layouts.py` says what
a record means. It takes keys by the names in `keys.py` out of `fields.py`, and refuses to leave out what matters, such
as a picture (`media.py`) or a missing part (`blanks.py`). `clues.py` is for what only the whole source can tell.
`choices.py` reads multiple-choice options, `messages.py` turns, `beside.py` what stands beside them, `tools.py` schemas
and calls, and `marks.py` masks and weights. `columns.py` and `values.py` bring names and cells into one form.
"""
