"""Choose the fastest plan that fits a call into the available memory.

Memory is predicted by a **trace**: a run of the engine on fake tensors, which have shapes but no data.

    choose.py         picks the plan; start here
    holding.py        picks which layers' inputs and attention outputs are held
    memory.py         scales a trace to the call's length
    tower.py          the memory of a vision tower and its features, by formula
    footprint.py      the input and the results of a trace
    trace.py          runs a trace
    fake_model.py     the copy of the model that a trace runs on
    meter.py          counts the memory and work of a trace
    stand_ins.py      stand-ins for kernels that cannot run on fake tensors
    rule_stand_in.py  the stand-in for linear attention's delta rule
    bound.py          an upper bound by formula, which often makes a trace unnecessary
    stock.py          traces the stock model, for comparison
    generation.py     the plan for generating from a prompt
"""
