"""`longspan web-ui`. The page trains nothing itself: it runs the other commands, and shows what they write.

Read `command.py`, `server.py` (behind `guard.py`) and `page.py`, and then a tab: `train_tab.py` (with `form.py`,
`values.py` and `check.py`), `runs_tab.py` (with `status.py`) or `try_tab.py`. They start processes through `jobs/`, and
draw with `markup.py`, `charts.py` and `language.py`.
"""
