"""The weight update (`optimizer.py`), its learning rate (`schedule.py`) and fp16 loss scaling (`loss_scale.py`)."""
