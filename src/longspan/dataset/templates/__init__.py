"""Renders a conversation with the chat template, and finds which characters of the text are trained.

Start at `chat.py`. It runs the template through `render.py`, finds each reply's stop token with `stops.py`, and places
reasoning with `thinking.py`. `windows.py` keeps the time linear in the number of messages. `trained.py` applies masks
and `--loss_scale`.
"""
