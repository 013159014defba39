"""From a model's name to a model that is ready to train.

`source.py` finds the model. `blueprint.py` settles all that needs no weights, with `placement.py` (device and dtype)
and `rope.py` (longer contexts). `build.py` loads the model and applies `quantise.py`, `lora.py`, `divide.py` (tensor
parallelism and sharding) and `runner.py` (the tiled engine, or stock transformers).

`stored.py` reads and writes weights a part at a time. `compact.py` and `compact_weights.py` load 4-bit experts and
checkpoints in FP8 or MXFP4. `galore.py` projects gradients to a low rank.

Four files are checks: `divisible.py` (flags that conflict with sharding), `driver.py` (a GPU that PyTorch cannot use),
`hub_code.py` (kernels that would be downloaded) and `identity.py` (a base model that has changed).
"""
