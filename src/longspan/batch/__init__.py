"""Tokenised rows, as the data pipeline hands them to the engine.

row.py          one training example: its token ids and labels
visual.py       an image or a video in a row
prefix_tree.py  finds the prefixes that rows share, so that each is computed once
"""
