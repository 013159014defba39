"""The update: `optimizer.py`, and `loss_scale.py` for fp16."""
