"""Last stages for a caller with a loss of its own, in place of the summed cross-entropy of `engine/tiled/`.

`logprobs.py` gives the log-probability of each target, and `hidden_states.py` what the backbone would. Both are
ordinary tensors under autograd, and whole on every rank.
"""
