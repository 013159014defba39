"""The algorithm: one forward and backward pass, layer by layer and tile by tile.

A call is a chain of **stages**: the embedding, each layer, and the head. Read the files in this order:

    stream.py        turns a batch into one stream of tokens, and cuts that into tiles
    context.py       the inputs of a call, and what its stages pass to each other
    stages.py        runs the stages in order
    embedding.py     the first stage
    layer.py         the forward and backward pass of one layer
    stock_layer.py   calls the model's own layer on one tile
    attention.py     attention across tiles and ranks
    kv_buffer.py     one layer's keys and values
    head_stage.py    the last stage
    heads.py         what the last stage computes: the loss, log-probabilities or hidden states
    autograd.py      joins the stages to PyTorch's autograd graph
    replay.py        makes a recomputation repeat the forward pass exactly

The remaining files handle special cases:

    carried/         recurrent modules and sparse attention's indexers, which carry a state from tile to tile
    tower.py         the vision tower, a stage before the embedding
    side_tensors.py  tensors other than hidden states that pass between tiles or layers
    moe_aux_loss.py  the load-balancing loss of a mixture of experts
    rank_sync.py     checks that all ranks are making the same call
    overlap.py       chooses how finely the exchange between ranks overlaps attention
    progress.py      estimates how much of a call is done
"""
