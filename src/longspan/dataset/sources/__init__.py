"""From a source's name to its files.

Start at `find.py`, which handles paths, patterns, folders and archives. `hub.py` fetches a data set from a hub, and
`code_base.py` joins a folder of source code into one document.
"""
