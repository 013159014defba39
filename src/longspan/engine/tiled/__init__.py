"""The algorithm: one forward and backward pass, layer by layer and tile by tile.

Read `stream.py` (from a batch to tiles), `context.py` and `stages.py`, and then the stages: `embedding.py`, `layer.py`
and `loss.py`. A layer runs `stock_layer.py`, and attends through `attention.py` and `kv_buffer.py`. `autograd.py` joins
the stages to PyTorch's graph, and `replay.py` makes a recomputation repeat the forward pass.

The rest is for special cases: `carried/` (mixers and indexers), `side_tensors.py` (their state, shared K/V),
`moe_aux_loss.py`, `rank_sync.py` and `progress.py`.
"""
