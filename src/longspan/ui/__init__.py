"""`longspan web-ui`. The page trains nothing itself: the server runs the other commands, and the page shows them.

`command.py` checks the flags, `server.py` starts Gradio, and `guard.py` controls access to it. `page.py` builds the
page, and `live.py` and `page.js` keep it up to date. The tabs are `train_tab.py` (with `form.py`, `objective.py`,
`values.py` and `check.py`), `runs_tab.py` (with `run_list.py`, `status.py` and `curves.py`) and `try_tab.py` (with
`try_panels/`). They start processes through `jobs/`, and draw with `markup.py` and `charts.py`. `language.py`
translates with `zh.yaml`.
"""
