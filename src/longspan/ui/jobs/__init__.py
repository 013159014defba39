"""The processes that the page starts, and what it knows of them. Nothing here draws, and nothing needs an open page.

Start at `runs.py`. A run is started through `recorded.py`, and `progress.py` reads its events, or `old_logs.py` if it
has none. `commands.py` starts all other jobs, which end with the server: commands, and through `worker.py` the
functions of `checks.py` and `resumption.py`. `chat.py` talks to `chat_worker.py`. `folders.py` keeps their files.
"""
