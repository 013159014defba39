"""Activations and frozen weights that are kept off the device.

Start at `store.py`, which holds tensors between the forward and the backward pass. `limits.py` says how much each tier
takes. The tiers are in `tiers.py` (pinned host memory) and `disk.py`, and `copy_stream.py` moves bytes beside the
computation. `weights.py` does the same for the layers' frozen weights, which `packing.py` lays out.
"""
