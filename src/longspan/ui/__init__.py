"""`longspan web-ui`. The page trains nothing itself: the server runs the other commands, and the page shows them.

Read `command.py`, `server.py` (behind `guard.py`), `live.py` and `page.py`, and then a tab: `train_tab.py` (with
`form.py`, `values.py` and `check.py`), `runs_tab.py` (with `status.py`) or `try_tab.py` (with `try_panels/`). They
start processes through `jobs/`, and draw with `markup.py`, `charts.py` and `language.py`.
"""
