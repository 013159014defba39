"""From a conversation to texts, and the characters of them that are trained.

Start at `chat.py`. It runs the model's template through `render.py`, ends replies by `stops.py`, and places reasoning
by `thinking.py`. `windows.py` keeps that linear for long conversations. `trained.py` applies masks and `--loss_scale`.
`prompting.py` keeps a run's system prompt and switches in the template that is saved with it.
"""
