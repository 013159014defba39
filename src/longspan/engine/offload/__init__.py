"""Offloading: keep activations and frozen weights in CPU memory or on disk. "Host" means the CPU.

- `store.py`: holds tensors between the forward and the backward pass. Start here.
- `tiers.py`, `disk.py`: the store's two tiers off the device, pinned CPU memory and a file.
- `copy_stream.py`: copies between GPU and CPU that overlap with computation.
- `weights.py`: keeps the layers' frozen weights in CPU memory.
- `packing.py`: lays those weights out in pinned buffers.
"""
