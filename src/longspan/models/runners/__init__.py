"""The two ways to run a model's layers: tiled by the engine, or stock, as transformers runs them.

`base.py` lists all that differs between `tiled.py` and `stock.py`. `choose.py` is the one place that decides.
"""
