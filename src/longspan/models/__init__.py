"""From a model's name to a model that is ready to train.

`source.py` finds the model. `blueprint.py` settles all that needs no weights, with `placement.py` (device and dtype)
and `rope.py` (longer contexts). `build.py` loads the model and applies `quantise.py`, `lora.py`, `divide.py` (tensor
parallelism and sharding) and `runner.py` (the tiled engine, or stock transformers).

`stored.py` reads weights a part at a time, and `as_trained.py` gives them the values that a run computed with.
`compact.py` and `compact_weights.py` load 4-bit experts and checkpoints in FP8 or MXFP4. `adapter_files.py` fits an
adapter from another tool to the model. `galore.py` projects gradients to a low rank. `tower.py` says whether a vision
tower is trained.

`saving.py` and `tokenizer_files.py` write a model's folder, with all that `heritage.py` takes over from its base.

Five files are checks: `divisible.py` (flags that conflict with sharding), `driver.py` (a GPU that PyTorch cannot use),
`hub_code.py` (kernels that would be downloaded), `identity.py` (a base model that has changed) and `untrained.py`
(tokens that a frozen head cannot learn).
"""
