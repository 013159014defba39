"""Text generation: prefill the prompt in tiles, then decode one token at a time.

decoder.py           reads prompts and samples replies; start here
cached_attention.py  attention over the KV cache, which is divided among the ranks
kv_cache.py          one layer's KV cache, which can spill to CPU memory or disk
"""
