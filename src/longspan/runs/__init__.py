"""The files in a run's folder: how to read them, and which run they belong to. Nothing here imports torch.

- `names.py`: the names of the files and folders.
- `stored.py`: reads the options and other records in a checkpoint.
- `best.py`: finds a run's best checkpoint.
- `manifest.py`: a checkpoint's checksums.
- `owner.py`: tells which run wrote a folder or a checkpoint.
- `events.py`: the `Listener` interface for following a run, and the --events_file log.
- `card.py`: the model card.
"""
