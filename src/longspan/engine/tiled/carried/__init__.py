"""Modules of a layer that carry a state from tile to tile.

    mixer.py    a mixer: a recurrent module, such as linear attention, Mamba-2 or a convolution
    indexer.py  an indexer: the module that selects the keys for sparse attention

Each file replaces the module's `forward`, and runs the original on one document's tokens at a time.
"""
