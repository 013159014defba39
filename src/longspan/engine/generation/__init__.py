"""Text generation: prefill the prompt in tiles, then decode one token at a time.

sampling.py          draws one reply, or many as a batch; start here
decoder.py           reads a prompt, and gives the logits of each next token
forks.py             many continuations of one cached text
prompt_features.py   the features of a prompt's images and videos
cached_attention.py  attention over the KV cache, which is divided among the ranks
kv_cache.py          one layer's KV cache, which can spill to CPU memory or disk
"""
