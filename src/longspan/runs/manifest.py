"""A checkpoint's manifest, which lists each file's size and SHA-256. Hashing is slow, so the ranks divide it."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def find_damage(folder: Path, part: int = 0, parts: int = 1) -> str | None:
    """Describe how `folder` differs from its manifest, or return None if it matches.

    To let ranks divide the work, the files are split into `parts` shares, and only share number `part` is hashed.
    """
    if isinstance(files := _listed_files(folder), str):
        return files
    present = {path.relative_to(folder).as_posix() for path in folder.glob("training/*.safetensors")}
    if not {"args.json", "training/state.json", *present} <= files.keys():
        return f"its {MANIFEST} does not list all its files"
    return _find_change(folder, dict(list(files.items())[part::parts]))


def find_damaged_weights(folder: Path) -> str | None:
    """Like `find_damage`, but only for the weights. The manifest and the training state may be absent."""
    if not (folder / MANIFEST).exists():
        return None
    if isinstance(files := _listed_files(folder), str):
        return files
    weights = {name: facts for name, facts in files.items() if name.endswith(".safetensors") and "/" not in name}
    return _find_change(folder, weights)


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _listed_files(folder: Path) -> dict[str, Any] | str:
    """The manifest's entries by file name, or a message if the manifest is missing or unreadable."""
    try:
        return dict(json.loads((folder / MANIFEST).read_text())["files"])
    except FileNotFoundError:
        return f"{MANIFEST} is missing"
    except (OSError, ValueError, KeyError, TypeError):
        return f"its {MANIFEST} cannot be read"


def _find_change(folder: Path, files: dict[str, Any]) -> str | None:
    for name, facts in files.items():
        try:
            if file_facts(folder / name) != facts:
                return f"{name} has changed since it was saved"
        except FileNotFoundError:
            return f"{Path(name).name} is missing"
        except (OSError, ValueError):
            return f"{name} cannot be read"
    return None


def file_facts(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
