"""Run a causal language model layer by layer, then tile by tile, on its own unmodified code."""
