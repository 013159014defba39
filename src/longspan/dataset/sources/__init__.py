"""Finds the files of a source, which is one entry of `--dataset` or `--val_dataset`.

Start at `find.py`, which handles paths, patterns, folders and archives. `hub.py` fetches a data set from a hub, and
`code_base.py` joins a folder of source code into one document. `named.py` finds the documents that rows name.
"""
