"""The processes that the page starts, and what it knows of them. Nothing here draws.

Start at `runs.py`. A run is started through `recorded.py`, and `progress.py` reads its events, or `old_logs.py` if it
has none. `commands.py` runs the commands that the page waits for. `folders.py` makes their folders.
"""
