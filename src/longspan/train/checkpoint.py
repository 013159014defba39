"""Checkpoints. One is written under a temporary name and renamed, so a folder called checkpoint-N was once whole."""

import hashlib
import json
import math
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import GenerationConfig, PreTrainedTokenizerBase

from longspan import __version__
from longspan.engine.swap import swapped
from longspan.errors import Failed, Refused, first_line
from longspan.models.build import without_progress_bars
from longspan.options.schema import SftOptions
from longspan.train.optimizer import Optimizer

FORMAT_VERSION = 1
# In a subfolder, because some servers take every safetensors file beside a model for its weights.
_OPTIMIZER = "training/optimizer.safetensors"
_STATE = "training/state.json"
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    """One that has been read and found whole."""

    folder: Path
    step: int
    data_fingerprint: str
    started: datetime
    arguments: dict[str, Any]
    rows_per_step: int  # over all data-parallel groups

    def restore(self, optimizer: Optimizer) -> None:
        optimizer.load_state(load_file(self.folder / _OPTIMIZER))


@dataclass(frozen=True)
class Saver:
    run: Path
    model: nn.Module
    tokenizer: PreTrainedTokenizerBase | None
    optimizer: Optimizer
    options: SftOptions
    data_fingerprint: str
    started: datetime
    rows_per_step: int

    def path(self, step: int) -> Path:
        return self.run / f"checkpoint-{step}"

    def save(self, step: int, eval_loss: float | None) -> Path:
        final, partial = self.path(step), self.run / f".partial-{step}-{os.getpid()}"
        try:
            shutil.rmtree(partial, ignore_errors=True)
            (partial / _STATE).parent.mkdir(parents=True)
            self._write(partial, step, eval_loss)
            _seal(partial)
            if final.exists():  # a damaged one, which resuming passed over
                final.rename(Path(tempfile.mkdtemp(prefix="damaged-", dir=self.run)) / final.name)
            partial.rename(final)
            _sync(self.run)
        except (OSError, SafetensorError) as error:
            raise Failed(
                f"Could not write {final}: {first_line(error)}. Earlier checkpoints are intact. "
                "Free some disk space, then add --resume_from_checkpoint auto."
            ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return final

    def rotate(self, newest: Path) -> None:
        """Keep the newest, the one with the lowest validation loss, and the latest others up to `save_total_limit`."""
        if not self.options.save_total_limit:
            return
        ours = (path for path in checkpoints_in(self.run) if (path / _MANIFEST).exists())
        older = [path for path in ours if step_of(path) < step_of(newest)]
        losses = {path: loss for path in [newest, *older] if (loss := _eval_loss(path)) is not None}
        kept = {newest, *sorted(losses, key=losses.__getitem__)[:1]}
        others = [path for path in older if path not in kept]
        for path in others[max(0, self.options.save_total_limit - len(kept)) :]:
            shutil.rmtree(path, ignore_errors=True)

    def _write(self, folder: Path, step: int, eval_loss: float | None) -> None:
        self._write_weights(self.model, folder)
        if not any(folder.glob("*.safetensors")):
            raise Failed(f"No weights were written for checkpoint-{step}. Use the versions in constraints.txt.")
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        write_arguments(folder, self.options)
        finite = eval_loss if eval_loss is not None and math.isfinite(eval_loss) else None
        run = {"data": self.data_fingerprint, "started": self.started.isoformat(), "rows_per_step": self.rows_per_step}
        _write_json(folder / _STATE, {"global_step": step, "eval_loss": finite, **run})
        if not self.options.save_only_model:
            with_masters = isinstance(self.model, PeftModel) or self.options.torch_dtype != "float32"
            save_file(self.optimizer.state(with_masters), folder / _OPTIMIZER)

    def _write_weights(self, model: Any, folder: Path) -> None:
        """An adapter is small, so it is saved from its fp32 masters. A whole model is saved in its own dtype."""
        # Left to itself, transformers saves on rank 0 alone, and writes nothing elsewhere without a word.
        with without_progress_bars(), swapped(model, "should_save_on_this_rank", bool):
            if isinstance(model, PeftModel):
                model.save_pretrained(folder, state_dict=model.state_dict() | self.optimizer.masters)
                return
            # transformers 5.17 refuses to save settings that it loads, such as a temperature without do_sample.
            with swapped(model, "generation_config", GenerationConfig()):
                model.save_pretrained(folder)
            model.generation_config.to_json_file(folder / "generation_config.json")


def write_arguments(folder: Path, options: SftOptions) -> None:
    versions = {"format_version": FORMAT_VERSION, "longspan_version": __version__}
    _write_json(folder / "args.json", versions | options.model_dump(mode="json"))


def checkpoints_in(run: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def find_damage(folder: Path) -> str | None:
    """How the folder differs from its manifest, if it does."""
    try:
        files = json.loads((folder / _MANIFEST).read_text())["files"]
        changed = next((name for name, facts in files.items() if _facts(folder / name) != facts), None)
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"its {_MANIFEST} cannot be read"
    return changed and f"{changed} has changed since it was saved"


def read_checkpoint(folder: Path) -> Checkpoint:
    """`folder` must be free of damage."""
    arguments = json.loads((folder / "args.json").read_text())
    writer = arguments.pop("longspan_version")
    if arguments.pop("format_version") > FORMAT_VERSION:
        raise Refused(f"{folder} was written by longspan {writer} in a newer format. Upgrade longspan.")
    if not (folder / _OPTIMIZER).exists():
        raise Refused(f"{folder} was saved with --save_only_model and has no optimizer state. Start a new run.")
    state = json.loads((folder / _STATE).read_text())
    rows = state.get("rows_per_step") or SftOptions(**arguments).rows_per_step  # without it, the run had one rank
    return Checkpoint(
        folder, state["global_step"], state["data"], datetime.fromisoformat(state["started"]), arguments, rows
    )


def _eval_loss(checkpoint: Path) -> float | None:
    try:
        return json.loads((checkpoint / _STATE).read_text())["eval_loss"]
    except (OSError, ValueError, KeyError):
        return None


def _seal(folder: Path) -> None:
    # PEFT's model card is left out: users edit it before they publish.
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "README.md")
    listed = {path.relative_to(folder).as_posix(): _facts(path) for path in files}
    _write_json(folder / _MANIFEST, {"format_version": FORMAT_VERSION, "files": listed})
    for path in [*folder.rglob("*"), folder]:
        _sync(path)


def _facts(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
