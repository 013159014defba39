"""Holds out validation rows, and checks that training does not see them.

`documents.py` finds, from their tokens, the rows that are about the same document. `split.py` holds whole documents
out. `overlap.py` reports validation rows and documents that are in the training data too.
"""
