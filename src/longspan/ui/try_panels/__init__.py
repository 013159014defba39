"""The parts of the Try tab.

`picker.py` chooses the checkpoint for `ask.py`, `needle.py` and `export.py`. The last two are a `command.py`, and the
first two take a text file through `document.py`.
"""
