"""The processes that the page starts, and their state. Nothing here draws, and nothing needs an open page.

`runs.py` manages training runs, which outlive the server. A run's process is `recorded.py`. `progress.py` reads its
events, and `old_logs.py` derives events from the log of a run that has none.

`commands.py` starts all other jobs, which end with the server. They are longspan commands, or functions from
`checks.py` and `resumption.py` that `worker.py` runs. `chat.py` talks to the model in `chat_worker.py`. `uploads.py`
keeps uploads, and `folders.py` makes folders for results.
"""
