"""Prefill in tiles, and decoding.

Start at `decoder.py`. It attends through `cached_attention.py`, which keeps a `kv_cache.py` for each layer.
"""
