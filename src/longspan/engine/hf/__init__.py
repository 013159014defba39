"""All that knows transformers' insides.

Read `structure.py` (where a model keeps its parts), `attention_interface.py` (how a stock layer reaches our attention)
and `embed_and_head.py`, with `layer_results.py`. `support.py` says what is refused, `adapters.py` which of PEFT's
settings are known, and `hub_kernels.py` takes downloaded kernels out.

Parts that see other tokens: `recurrence.py`, `delta_rule.py` and `mixer_heads.py` (linear attention, Mamba-2),
`indexer.py` (sparse attention) and `temperature.py`.

Quantised weights: `quantised.py` runs bitsandbytes' layers, `formats.py` holds NF4, FP8 and MXFP4, and
`dequantising.py` gives those to stock modules.
"""
