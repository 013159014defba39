"""Training, as `longspan sft`, `pt` and `rlhf` do it. Read the first three files in order.

- `job.py`: one rank's work from start to end.
- `setup.py`: every decision and check that comes before the weights load.
- `loop.py`: the training loop, which minimises an objective from `longspan.objectives`.
- `cadence.py`: when to log, validate, save and stop early.
- `retry.py`: repeats a step that ran out of memory.
- `reference.py`: the reference model's log-probabilities, for preference tuning.
- `summary.py`, `display.py` and `ending.py`: what is printed before, during and after training.
- `logs.py`: logging.jsonl and TensorBoard.
- `optim/`: the optimizer. `checkpoints/`: saving and resuming. `reporting/`: callbacks and experiment trackers.
"""
