"""The code that depends on the internals of transformers, PEFT and bitsandbytes.

Running a stock model in tiles:
- `structure.py`: finds a model's layers and sizes. Start here.
- `attention_interface.py`: routes a stock layer's attention to the engine.
- `embed_and_head.py`: runs the parts before the first layer and after the last.
- `layer_results.py`: handles layers that return a tuple.
- `support.py`, `adapters.py`: which models and PEFT settings are refused.
- `hub_kernels.py`: removes kernels that transformers downloaded from the hub.

Other modules that depend on earlier tokens:
- `recurrence.py`, `delta_rule.py`, `mixer_heads.py`: linear attention and Mamba-2.
- `indexer.py`: the selection of keys for sparse attention.
- `temperature.py`: Llama 4's scaling of queries by position.

Quantised weights:
- `quantised.py`: quantised linear layers, including bitsandbytes'.
- `formats.py`: stores and decodes NF4, FP8 and MXFP4.
- `dequantising.py`: lets stock modules use weights in those formats.
"""
