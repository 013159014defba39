"""All that knows transformers' insides.

Read `structure.py` (where a model keeps its parts), `attention_interface.py` (how a stock layer reaches our attention)
and `embed_and_head.py`. `recurrence.py` carries linear attention's state, `quantised.py` runs bitsandbytes' layers, and
`hub_kernels.py` takes downloaded kernels out. `support.py` says what is refused, and `adapters.py` which of PEFT's
settings are known.
"""
