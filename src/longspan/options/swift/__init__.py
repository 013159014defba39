"""What becomes of the flags of ms-swift, transformers and TRL that are not options here.

`translate.py` renames some. It accepts those in `ignored.py` with a notice, and those in `fixed.py` only with the
values that say what happens here anyway. `deepspeed.py` turns a DeepSpeed configuration into flags.
"""

from longspan.options.swift.fixed import FIXED
from longspan.options.swift.ignored import IGNORED
from longspan.options.swift.translate import ALIASES, SWITCHES, translate

__all__ = ["ALIASES", "FIXED", "IGNORED", "SWITCHES", "translate"]
