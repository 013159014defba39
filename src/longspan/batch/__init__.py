"""Tokenised rows, as the data pipeline hands them to the engine.

row.py          one training example: its token ids and labels
prefix_tree.py  finds the prefixes that rows share, so that each is computed once
"""
