"""Detects validation rows that training sees too. Their loss is too low to choose a checkpoint by."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from longspan.dataset.formats.files import File
from longspan.dataset.rows import Stored
from longspan.dataset.sharing.groups import connected
from longspan.dataset.sources.find import Name
from longspan.dataset.validation.documents import WHOLE, Keys, keys_of
from longspan.utils.errors import Refused
from longspan.utils.text import counted

Files = Mapping[Name, Sequence[File]]


def check_apart(training: Files, validation: Files) -> None:
    """Refuse a file that is in both the training and the validation data, unless both flags name it directly."""
    trained = {(x.path.resolve(), x.member, x.sheet): name for name, files in training.items() for x in files}
    for name, files in validation.items():
        for file in files:
            other = trained.get((file.path.resolve(), file.member, file.sheet))
            if other and (file.member or not (Path(name.place).is_file() and Path(other.place).is_file())):
                raise Refused(
                    f"{file.name} is in both --dataset {other} and --val_dataset {name}, so the run would be validated "
                    "on its training rows. Name each side's own files, or use --split_dataset_ratio in place of "
                    "--val_dataset."
                )


def describe_overlap(training: Stored, validation: Stored) -> str | None:
    if not (training and validation):
        return None
    training, own = training.once_each(), keys_of(validation)
    theirs = keys_of(training, among=set(own.hashes.tolist()))
    theirs = theirs._replace(rows=theirs.rows + len(validation))
    both = Keys(*map(np.append, own, theirs)).telling(len(training) + len(validation))
    seen = both.where((both.rows < len(validation)) & np.isin(both.hashes, theirs.hashes) & (both.kinds != WHOLE))
    same = np.isin(validation.column("prompt"), training.column("prompt"))
    documents = len(set(connected(len(validation), seen.rows, seen.hashes)[seen.rows].tolist()))
    found = [f"{same.sum():,} {'is' if same.sum() == 1 else 'are'} also in the training data"] if same.any() else []
    if documents:
        about = "1 is" if (count := len(set(seen.rows.tolist()))) == 1 else f"{count:,} are"
        found.append(f"{about} about {counted(documents, 'document')} that the training data has too")
    if not found:
        return None
    first = validation.place(int(same.argmax() if same.any() else seen.rows[0]))
    return (
        f"Of {counted(len(validation), 'validation row')}, {' and '.join(found)} (the first at {first}). "
        "So the validation loss is lower than it would be on new data."
    )
