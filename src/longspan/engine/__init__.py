"""Run a causal language model layer by layer, then tile by tile, on its own unmodified code.

Start with `prepare.py` and `engine.py`, then read `tiled/`. The other parts can be read in any order.

    prepare.py      the entry point: connects a model's `forward` to the engine
    engine.py       one call: plans its memory, cuts it into tiles and runs it
    arguments.py    converts transformers' arguments to a `TokenBatch`, and the result back
    token_batch.py  the engine's input, in which a prefix that rows share appears once
    settings.py     the caller's settings, the plan for one call, and the default tile sizes
    schedule.py     which layers' inputs are held, and when the others are made again
    backbone.py     tiles for trainers that call the backbone, as TRL's do
    classifier.py   sequence classifiers and reward models, which read one token of each row
    trainer.py      sequence parallelism inside transformers' `Trainer`
    frequencies.py  keeps RoPE's frequencies in fp32
    tables.py       n-gram embedding tables, which may stay off the device

    tiled/          the algorithm: the forward and backward pass in tiles
    hf/             all code that depends on transformers' internals
    vision/         images and videos
    fused/          faster forms of LoRA, SwiGLU, norms, RoPE and the loss
    offload/        keeps activations and weights in CPU memory or on disk
    planner/        chooses the fastest plan that fits in memory
    generation/     prefill in tiles, and decoding
    selfcheck/      compares an untested model family's gradients with the stock model's
"""
