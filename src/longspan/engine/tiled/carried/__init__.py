"""Parts of a layer that carry a state from tile to tile: `mixer.py` and `indexer.py`.

Each stands in for the part's `forward`, and runs it on one document's tokens at a time.
"""
