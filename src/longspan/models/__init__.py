"""From a model's name to a model that is ready to train.

Read `source.py` (find it), `blueprint.py` (all that needs no weights, with `placement.py` and `rope.py`) and
`build.py`, which loads it and applies `quantise.py`, `lora.py` and `divide.py`. `stored.py` reads and writes weights in
parts, `divisible.py`, `driver.py` and `hub_code.py` refuse what cannot work, and `galore.py` projects gradients.
`compact.py` and `compact_weights.py` load 4-bit experts and checkpoints in FP8 or MXFP4.
"""
