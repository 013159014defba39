"""Module paths and names of earlier releases, which still work with a warning. Nothing new needs to be read here.

`table.py` lists them, and `aliases.py` serves them. `adapters.py` has the few whose arguments have changed too.
"""
