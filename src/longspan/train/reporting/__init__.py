"""Reports a run's progress to outside code.

- `callbacks.py`: calls the user's `transformers.TrainerCallback` objects.
- `trackers.py`: sends metrics to wandb, SwanLab and MLflow.
- `clients.py`: the separate process in which each of those trackers runs.
"""
