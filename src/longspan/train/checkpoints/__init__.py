"""A run's folder and its checkpoints.

Start at `checkpoint.py`, which writes and reads one, with `state.py` for the optimizer and `manifest.py` for checksums.
`folder.py` chooses and locks the run's folder. `owner.py` tells which run wrote what, and `space.py` whether
checkpoints fit. `best.py` finds a run's best checkpoint, `rotation.py` deletes old ones, and `resume.py` finds the one
to go on from. `base.py` tells whether the base model has changed since, and `inputs.py` keeps what resuming needs of
the cache. `names.py` has the names that other programs look for. `card.py` is the model card.
"""
