"""The fastest plan that fits a call into the memory there is.

Start at `choose.py`. It scales what `trace.py` finds by running the engine on a `fake_model.py` under a `meter.py`,
with `stand_ins.py` for the kernels. `stock.py` traces the stock model in the same way, for comparison, and
`generation.py` plans for a prompt.
"""
