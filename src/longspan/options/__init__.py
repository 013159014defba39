"""Every option, declared once. Nothing here imports torch.

Read `schema.py` (the groups, with `value_types.py`) and `commands.py` (what each command takes). `read.py` parses a
command line, with `yaml_file.py`. `swift/` translates other tools' flags. `resolve.py` validates,
with `rope_keys.py` and `schedules.py`, and `idle.py` names the flags without effect. `help.py` and `reference.py`
describe them, with `kinds.py`. `preference.py` has the rules of `rlhf`, and `adapter.py` what `--adapters` brings.
"""
