"""The parts of the Try tab.

`picker.py` chooses the checkpoint for the three panels: `ask.py`, `needle.py` and `export.py`. The needle test and the
export run their commands through `command.py`. `document.py` is the document field of the chat and the needle test.
"""
