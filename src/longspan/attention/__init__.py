"""Causal attention computed block by block, on any device.

Tensors here have no batch: queries, keys and values are [tokens, heads, dim], log-sum-exp (LSE) is [tokens, heads].
"""
