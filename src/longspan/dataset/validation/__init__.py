"""Which rows are held out, and whether training has seen them.

`documents.py` tells from their tokens which rows are about one document. `split.py` holds whole documents out, and
`overlap.py` checks validation data that the user has named.
"""
