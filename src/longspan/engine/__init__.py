"""Run a causal language model layer by layer, then tile by tile, on its own unmodified code.

Read `prepare.py` (the way in; `backbone.py` and `trainer.py` are for trainers), `engine.py` (one call),
`arguments.py`, `settings.py`, `shared_prefix.py`, `frequencies.py` and `tables.py`, and then `tiled/`, which is the
algorithm. The other packages serve it, and can be read in any order:

    hf/          all that knows transformers' insides
    outputs/     log-probabilities or hidden states in place of the loss
    fused/       faster forms of LoRA, SwiGLU, norms, RoPE and the loss
    offload/     activations and weights on the host or the disk
    planner/     the fastest plan that fits the memory
    generation/  prefill in tiles, and decoding
    selfcheck/   an untested family against its own stock gradients
"""
