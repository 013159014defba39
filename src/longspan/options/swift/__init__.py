"""Handles the flags of ms-swift, transformers and TRL that are not longspan options.

`translate.py` is the entry point, and renames the flags that have an equivalent here. The flags in `ignored.py` are
accepted with a note. The flags in `fixed.py` are refused, unless their value describes what longspan does anyway.
`deepspeed.py` turns a DeepSpeed configuration into flags.
"""

from longspan.options.swift.fixed import FIXED
from longspan.options.swift.ignored import IGNORED
from longspan.options.swift.translate import ALIASES, SWITCHES, translate

__all__ = ["ALIASES", "FIXED", "IGNORED", "SWITCHES", "translate"]
