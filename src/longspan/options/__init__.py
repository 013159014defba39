"""The options of all commands: their declarations, parsing, validation and help. Nothing here imports torch.

Start with `schema.py`, which declares the shared options in groups with the types from `value_types.py`. `commands.py`
lists the commands and their own options, and `objectives.py` lists the objectives of `rlhf`.

`read.py` parses a command line, and `yaml_file.py` a YAML file. `swift/` translates other tools' flags. `resolve.py`
validates the values and fills in defaults, helped by `adapter.py` (--adapters) and `schedules.py`
(--lr_scheduler_kwargs). `idle.py` gives notes on flags that have no effect.

`help.py` writes --help, and `kinds.py` says which values each flag takes. `prompting.py` stores the chat template and
the system prompt in the tokenizer.
"""
