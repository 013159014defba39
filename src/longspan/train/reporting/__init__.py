"""Other people's code that follows a run.

`callbacks.py` calls transformers' `TrainerCallback`s. `trackers.py` feeds wandb, SwanLab and MLflow, each of which runs
`clients.py` in a process of its own.
"""
