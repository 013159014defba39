"""The losses that training minimises.

`base.py` defines what an objective is. `supervised.py` is the objective of `sft` and `pt`. `rlhf` uses `pairs.py` (DPO,
CPO, SimPO and ORPO) and `kto.py`. Those two build on `preference.py`, and read their data with `records.py`.
`scoring.py` computes rows' log-probabilities without gradients, and `preferred.py` reads such data for `eval`.

`classification.py` (with `labels.py`) and `reward_pairs.py` train a head that scores a whole row. `frozen_head.py` runs
such a model once it is trained.
"""
