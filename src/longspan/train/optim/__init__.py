"""The update: `optimizer.py`, with `schedule.py` for its rate and `loss_scale.py` for fp16."""
