"""The fastest plan that fits a call into the memory there is.

Start at `choose.py`. It scales what `trace.py` finds by running the engine on a `fake_model.py` under a `meter.py`,
with `stand_ins.py` and `rule_stand_in.py` for the kernels. `footprint.py` has what a trace is given and finds, and
`bound.py` the arithmetic that spares one. `stock.py` traces the stock model in the same way, for comparison, and
`generation.py` plans for a prompt.
"""
