"""A data set on a hub, or a local folder laid out like one.

`datasets` finds and fetches its files, and our own readers read them. Its conversion to Arrow would turn some answers
into dates or floats, and give tool arguments keys that they never had.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from longspan.data.formats.files import File
from longspan.errors import Refused, first_line

SPLITS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev", "eval", "test")}


def is_described(folder: Path) -> bool:
    """Whether its README.md is a data set card that lists the files."""
    card = folder / "README.md"
    text = card.read_text("utf-8", "replace").lstrip("\ufeff") if card.is_file() else ""
    return text.startswith("---") and "\nconfigs:" in text[3:].partition("\n---")[0]


def hub_files(
    name: str, subset: str | None, split: str, use_hf: Literal["auto"] | bool, notes: list[str]
) -> list[File]:
    if not find_spec("datasets"):
        raise Refused(f"{name} is not a file, and data sets need the package datasets. Run `pip install datasets`.")
    import datasets

    with _hushed():
        splits = _builder(datasets, name, subset, use_hf).config.data_files or {}
        # Failing the plain name, one such as train_sft.
        named = [x for each in SPLITS[split] for x in splits if x == each]
        named += [x for each in SPLITS[split] for x in splits if x.startswith(f"{each}_")]
        chosen = named[0] if named else None
        if chosen is None and (len(splits) != 1 or "train" in splits):
            remedy = "Download it, and name its files" if split == "train" else "Use --split_dataset_ratio"
            raise Refused(f"{name} has no {split} split, only {', '.join(map(str, splits)) or 'none'}. {remedy}.")
        chosen = chosen or next(iter(splits))
        if len(splits) > 1 or chosen != split:
            notes.append(f"Of the splits of {name} ({', '.join(map(str, splits))}), {chosen} is used for {split}.")
        addresses = [str(address) for address in splits[chosen]]
        try:
            paths = datasets.DownloadManager(record_checksums=False).download(addresses)
        except Exception as error:  # its errors share no base class
            raise Refused(f"Cannot fetch the files of {name}: {first_line(error)}. Try again.") from error
    return [File(Path(path), address) for path, address in zip(paths, addresses, strict=True)]


def _builder(datasets: Any, name: str, subset: str | None, use_hf: Literal["auto"] | bool) -> Any:
    tried, remedy = f"The data {name} does not exist here", "Check the name, and run `hf auth login` if it is gated."
    if Path(name).is_absolute() or use_hf is not False:
        try:
            return datasets.load_dataset_builder(name, subset)
        except ValueError as error:  # no such subset, or one is needed
            raise Refused(f"{name}: {' '.join(str(error).split()[:60])}. Write it as {name}:SUBSET.") from error
        except Exception as error:
            if Path(name).is_absolute():
                raise Refused(f"Cannot read the data set {name}: {first_line(error)}. Check its README.md.") from error
            tried += f", and the Hugging Face hub did not serve it ({first_line(error)})"
    if use_hf is True:
        raise Refused(f"{tried}. {remedy}")
    if not find_spec("modelscope"):
        raise Refused(f"{tried}. {remedy} To look on ModelScope, install the extra longspan[modelscope].")
    from modelscope import dataset_snapshot_download

    try:
        folder = dataset_snapshot_download(name)
    except Exception as error:
        raise Refused(f"{tried}; ModelScope did not serve it ({first_line(error)}). {remedy}") from error
    return _builder(datasets, str(Path(folder).absolute()), subset, use_hf)


@contextmanager
def _hushed() -> Iterator[None]:
    """Its warnings are of a conversion that does not happen here."""
    logger = logging.getLogger("datasets")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
