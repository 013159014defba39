"""Turns the records of a source into examples: token ids, plain text or a conversation.

Start at `records.py`, which walks through the records. `nested.py` makes one record for each question about a document.
`attached.py` puts in the text of the files that a record names, and `pictures.py` its images. `layouts.py` recognises a
record's layout from the key names in `keys.py`, and reads it. `fields.py` tracks which keys were used, and refuses a
record if text or an important key was not. `prose.py` finds the text in lists and objects. `blanks.py` detects a
missing document or question, and `clues.py` handles checks that need the whole source.

`messages.py` reads a conversation's turns, `beside.py` the keys beside them, `tools.py` tool schemas and calls,
`traces.py` other forms of them, `marks.py` masks and weights, `answers.py` answers and `choices.py` their options.
`columns.py` normalises column names. `values.py` reads cell values, and detects pictures and file names among them.
"""
