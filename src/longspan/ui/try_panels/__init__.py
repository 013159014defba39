"""The parts of the Try tab.

`picker.py` chooses the checkpoint for the four panels: `ask.py`, `evaluate.py`, `needle.py` and `export.py`. The last
three run their commands through `command.py`. `path_field.py` is their field for a file that may be uploaded.
"""
