"""Every option, declared once. Nothing here imports torch.

Read `schema.py` (the groups) and `commands.py` (what each command takes). `read.py` parses a command line, `swift.py`
and `deepspeed.py` translate other tools' flags, and `resolve.py` validates. `help.py` and `reference.py` describe them,
with `kinds.py`.
"""
