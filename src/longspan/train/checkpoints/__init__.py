"""Writing a run's folder and its checkpoints, and resuming from them. `longspan.runs` has the code that only reads.

- `checkpoint.py`: writes and reads one checkpoint. Start here.
- `state.py`: the optimizer's state on disk.
- `manager.py`: which ranks save, both on schedule and after a failure.
- `folder.py`: chooses and locks the run's folder.
- `space.py`: checks that the checkpoints will fit on the disk.
- `rotation.py`: deletes old checkpoints.
- `resume.py`: finds the checkpoint to resume from, and checks that the flags and the data still match it.
"""
