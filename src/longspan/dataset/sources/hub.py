"""Finds the files of a data set on a hub, or in a local folder with the same layout.

The `datasets` library says which files belong to a split, but our own parsers read them. The library's conversion to
Arrow would turn some answers into dates or floats, and add keys to the arguments of tool calls.
"""

import glob
import json
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml
from huggingface_hub import HfApi, cached_assets_path, hf_hub_download, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.repocard import metadata_load

from longspan.dataset.formats.files import File
from longspan.dataset.formats.read import SUFFIXES
from longspan.utils.errors import Refused, first_line
from longspan.utils.files import write_result
from longspan.utils.hubs import from_a_hub
from longspan.utils.notices import notify
from longspan.utils.text import counted, some

SPLITS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev", "eval", "test")}

_CARD = "README.md"


class _Wanted(NamedTuple):
    name: str
    subset: str | None
    split: str


def is_described(folder: Path) -> bool:
    """Whether the folder's README.md is a data set card that lists the data files."""
    card = folder / _CARD
    text = card.read_text("utf-8", "replace").lstrip("\ufeff") if card.is_file() else ""
    return text.startswith("---") and "\nconfigs:" in text[3:].partition("\n---")[0]


def hub_files(name: str, subset: str | None, split: str, use_hf: Literal["auto"] | bool) -> list[File]:
    wanted = _Wanted(name, subset, split)

    def in_folder(folder: str) -> list[File]:
        return [File(Path(folder, path), f"{name}/{path}") for path in _chosen(Path(folder), wanted)]

    def from_modelscope(is_offline: bool) -> list[File]:
        from modelscope import snapshot_download

        return in_folder(snapshot_download(name, repo_type="dataset", local_files_only=is_offline))

    if Path(name).is_absolute():
        return in_folder(name)
    return from_a_hub(f"The data {name}", use_hf, lambda: _from_hugging_face(wanted), from_modelscope)


def _from_hugging_face(wanted: _Wanted) -> list[File]:
    """Download only the split's files. The list of all files is cached, so that an offline run picks the same ones."""
    name = wanted.name
    kept = cached_assets_path("longspan", name, "listing") / "files.json"
    try:
        commit = HfApi().dataset_info(name).sha
        # `dataset_info` lists files too (`siblings`), but the hub truncates that list for a large repository.
        paths = HfApi().list_repo_files(name, revision=commit, repo_type="dataset")
    except Exception as error:
        if not kept.exists():
            with suppress(LocalEntryNotFoundError):
                folder = snapshot_download(name, repo_type="dataset", local_files_only=True)
                raise Refused(
                    f"The hub did not list the files of {name} ({first_line(error)}), and the cache may hold only some "
                    f"of them. Run once with a network, or if they are all there give {folder} as the data set."
                ) from error
            raise
        notify(f"The hub did not list {name} ({first_line(error)}), so its cached version is read.")
        listing, is_listed = json.loads(kept.read_text()), False
    else:
        listing, is_listed = {"commit": commit, "files": paths}, True

    def fetch(path: str) -> Path:
        return Path(hf_hub_download(name, path, repo_type="dataset", revision=listing["commit"]))

    with tempfile.TemporaryDirectory() as scratch:
        for path in (Path(scratch, x) for x in listing["files"] if ".." not in Path(x).parts and x[:1] != "/"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(fetch(_CARD).read_bytes() if path == Path(scratch, _CARD) else b"")
        files = [File(fetch(path), f"{name}/{path}") for path in _chosen(Path(scratch), wanted)]
    if is_listed:
        write_result(str(kept), [json.dumps(listing)])
    return files


def _chosen(folder: Path, wanted: _Wanted) -> list[str]:
    """Return the relative paths of the wanted split's files. Only the card is opened, so the others may be empty."""
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns

    name, config, root = wanted.name, _config(folder, wanted), folder.resolve()
    if not (base := (root / config.get("data_dir", "")).resolve().as_posix()).startswith(root.as_posix()):
        raise Refused(f"The {_CARD} of {name} names a folder outside it. Name that folder yourself.")
    listed, found = config.get("data_files"), []
    try:
        patterns = {str(x): y for x, y in (sanitize_patterns(listed) if listed else get_data_patterns(base)).items()}
    except (FileNotFoundError, ValueError, TypeError, KeyError) as error:
        raise Refused(f"Found no data files in {name}. Check its {_CARD}.") from error
    for pattern in patterns[_split_among(list(patterns), wanted)]:
        if "://" in pattern or Path(pattern).is_absolute() or ".." in Path(pattern).parts:
            raise Refused(
                f"The data set card ({_CARD}) of {name} lists {pattern}, which is outside the data set's folder, and "
                "so is not read. To train on that file, give its path as --dataset."
            )
        try:
            found += resolve_pattern(pattern, base)
        except FileNotFoundError:
            if listed and not glob.has_magic(pattern):
                raise Refused(f"{name} lacks {pattern}, which its {_CARD} lists. Download it again.") from None
    paths = list(dict.fromkeys(Path(path).relative_to(root).as_posix() for path in found))
    return _of_one_format(paths, wanted, is_listed=bool(listed))


def _config(folder: Path, wanted: _Wanted) -> dict[str, Any]:
    """Return the card's config for the wanted subset. If the card has no configs, a subset is a subfolder."""
    name, subset = wanted.name, wanted.subset
    try:
        card = metadata_load(folder / _CARD) if (folder / _CARD).is_file() else None
        listed = (card or {}).get("configs") or ()
        configs = {str(each["config_name"]): each for each in listed if each.keys() & {"data_files", "data_dir"}}
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise Refused(f"Cannot read the data set {name}: {first_line(error)}. Check its {_CARD}.") from error
    if not configs:
        if subset in (None, "default"):
            return {}
        places = [path for parent in (folder, folder / "data") for path in sorted(parent.glob("[!.]*/"))]
        configs = {path.name: {"data_dir": str(path.relative_to(folder))} for path in places}
    defaults = [x for x, each in configs.items() if len(configs) == 1 or x == "default" or each.get("default")]
    if (chosen := subset or next(iter(defaults), None)) not in configs:
        problem = f"has no subset {subset}" if subset else "has several subsets"
        raise Refused(f"{name} {problem}. It has {some(list(configs), 30) or 'none'}. Write it as {name}:SUBSET.")
    return configs[chosen]


def _split_among(splits: list[str], wanted: _Wanted) -> str:
    name, _, split = wanted
    named = [x for each in SPLITS[split] for x in splits if x == each]
    named += [x for each in SPLITS[split] for x in splits if x.startswith(f"{each}_")]  # such as train_sft
    if not named and (len(splits) != 1 or "train" in splits):
        remedy = "Download it, and name its files" if split == "train" else "Use --split_dataset_ratio"
        raise Refused(f"{name} has no {split} split, only {', '.join(splits) or 'none'}. {remedy}.")
    chosen = (named or splits)[0]
    if len(splits) > 1 or chosen != split:
        notify(f"Of the splits of {name} ({', '.join(splits)}), {chosen} is used for {split}.")
    return chosen


def _of_one_format(paths: list[str], wanted: _Wanted, is_listed: bool) -> list[str]:
    """Keep the files of the most common format, or of all readable formats if the card lists the files.

    A repository often has the same rows in two formats, and metadata as JSON.
    """
    suffixes = {path: File(Path(path), path).suffix for path in paths}
    order = [".parquet", ".arrow", ".jsonl", *SUFFIXES, ".zip"]
    counts = Counter(suffix for suffix in suffixes.values() if suffix in order)
    if not counts:
        raise Refused(
            f"{wanted.name} has no files in a format that is read, only {some(paths) or 'none'}. Convert them."
        )
    if not is_listed and ".json" in counts and counts.keys() & {".parquet", ".arrow", ".jsonl", ".csv"}:
        del counts[".json"]
    formats = counts.keys() if is_listed else {max(counts, key=lambda x: (counts[x], -order.index(x)))}
    if others := [path for path in paths if suffixes[path] not in formats]:
        notify(f"Left out {counted(len(others), 'file')} of {wanted.name} in other formats: {some(others)}.")
    return [path for path in paths if suffixes[path] in formats]
