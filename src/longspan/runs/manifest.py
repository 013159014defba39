"""A checkpoint's manifest: the size and SHA-256 of each file. Ranks share the hashing, which is the slow part."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def find_damage(folder: Path, part: int = 0, parts: int = 1) -> str | None:
    """How the folder differs from its manifest, if it does. Only that part of the files is read."""
    if isinstance(files := _listed_files(folder), str):
        return files
    present = {path.relative_to(folder).as_posix() for path in folder.glob("training/*.safetensors")}
    if not {"args.json", "training/state.json", *present} <= files.keys():
        return f"its {MANIFEST} does not list all its files"
    return _find_change(folder, dict(list(files.items())[part::parts]))


def find_damaged_weights(folder: Path) -> str | None:
    """The same for what using the model needs. The folder may have no manifest, or have lost its training state."""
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
    """Or else what is wrong with the manifest."""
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
