"""The weight update with fp16 loss scaling (`optimizer.py`), and its learning rate (`schedule.py`)."""
