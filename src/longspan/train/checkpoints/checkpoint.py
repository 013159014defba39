"""Writes and reads checkpoints.

A checkpoint is written under a temporary name and then renamed, so a half-written folder is never called checkpoint-N.
"""

import itertools
import json
import math
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedTokenizerBase

from longspan import __version__
from longspan.dataset.rows import Numbers
from longspan.models.heritage import Heritage
from longspan.models.lora import whole_tensors
from longspan.models.saving import WeightWriter, layer_of, save_weights
from longspan.models.source import Source
from longspan.models.tokenizer_files import save_tokenizer
from longspan.options.schema import TrainOptions
from longspan.parallel.ranks import Ranks
from longspan.runs.card import CARD, Card
from longspan.runs.manifest import FORMAT_VERSION, MANIFEST, file_facts, sync, write_json
from longspan.runs.names import ARGUMENTS, PROMPTS, STATE, TRAINING
from longspan.runs.owner import new_run_id
from longspan.runs.stored import migrated
from longspan.train.checkpoints import rotation
from longspan.train.checkpoints.space import cannot_write
from longspan.train.checkpoints.state import has_state, read_state, write_state
from longspan.train.optim.optimizer import Optimizer
from longspan.utils.errors import Failed, Refused, first_line
from longspan.utils.notices import notify
from longspan.utils.swap import swapped
from longspan.utils.terminal import without_progress_bars

_LEAST_FILE = 2**26


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read and found undamaged."""

    folder: Path
    step: int
    data_fingerprint: str
    started: datetime
    arguments: dict[str, Any]
    rows_per_step: int  # over all data-parallel groups
    state: dict[str, Any] = field(default_factory=dict)  # all of its state.json

    @property
    def reference(self) -> str | None:
        """The name of the file with the reference model's scores, if the objective has a reference."""
        return self.state.get("reference")

    def restore(self, optimizer: Optimizer) -> None:
        optimizer.load_state(read_state(self.folder / TRAINING, optimizer.shard_spec))


@dataclass(frozen=True)
class Saver:
    run: Path
    model: nn.Module
    tokenizer: PreTrainedTokenizerBase | None
    optimizer: Optimizer
    options: TrainOptions
    data_fingerprint: str
    started: datetime
    rows_per_step: int
    writers: Ranks = field(default_factory=Ranks)  # the ranks that call `save`; the first writes the unsharded files
    run_id: str = field(default_factory=new_run_id)
    # Extra entries for state.json, about the base model, the reference model and the validation.
    facts: Mapping[str, Any] = field(default_factory=dict)
    prompts: Numbers | None = None  # the hash of every prompt that the model has been trained on
    heritage: Heritage | None = None  # in full tuning, on the first of the writers

    def path(self, step: int) -> Path:
        return self.run / f"checkpoint-{step}"

    def save(self, step: int, eval_loss: float | None, timed: bool = False) -> Path:
        """Write the checkpoint of `step`, and return its folder.

        `timed` marks an extra checkpoint, outside the regular schedule. Unless it is the best, it is deleted once the
        next checkpoint is complete.
        """
        final, leads = self.path(step), not self.writers.rank
        partial = self.writers.gather(self.run / f".partial-{step}-{secrets.token_hex(4)}")[0]
        try:
            (partial / TRAINING).mkdir(parents=True, exist_ok=True)
            self._write(partial, step, eval_loss, timed)
            self.writers.gather(None)
            seal(partial, self.writers)
            if leads:
                set_aside([final])  # if this exists, it is a damaged checkpoint that resuming skipped
                partial.rename(final)
                sync(self.run)
        except (OSError, SafetensorError) as error:
            raise cannot_write(str(final), self.run, error) from error
        finally:
            if leads:
                shutil.rmtree(partial, ignore_errors=True)
        if leads:
            self._write_card(final)
        return final

    def rehearse(self) -> None:
        """Write a trial checkpoint and delete it, so that a run that cannot save fails before it trains."""
        partial = self.writers.gather(self.run / f".partial-0-{secrets.token_hex(4)}")[0]
        try:
            (partial / TRAINING).mkdir(parents=True, exist_ok=True)
            self._write(partial, 0, None, False)
            self.writers.gather(None)
        except (OSError, SafetensorError) as error:
            raise Refused(
                f"Cannot write a checkpoint in {self.run}: {first_line(error)}. "
                "Free some disk space, or give another --output_dir."
            ) from error
        except (RuntimeError, ValueError) as error:
            if isinstance(error, Failed | Refused | torch.OutOfMemoryError | torch.distributed.DistError):
                raise
            raise Refused(
                f"This model could not be saved ({first_line(error)}), so training did not start. "
                "Try other --target_modules or --modules_to_save."
            ) from error
        finally:
            if not self.writers.rank:
                shutil.rmtree(partial, ignore_errors=True)

    def rotate(self, newest: Path) -> None:
        """Delete the older checkpoints that this run no longer needs to keep."""
        rotation.rotate(newest, self.run_id, self.options)

    def _write(self, folder: Path, step: int, eval_loss: float | None, timed: bool) -> None:
        is_adapter = isinstance(self.model, PeftModel)
        # By default transformers saves only on rank 0, and silently writes nothing on other ranks.
        with without_progress_bars(), swapped(self.model, "should_save_on_this_rank", bool):
            if is_adapter:
                self._write_adapter(self.model, folder)
            elif self.options.is_divided:
                self._write_gathered(self.model, folder)
            else:
                save_weights(self.model, folder)
        if not self.options.save_only_model:
            tensors = self.optimizer.state(with_masters=is_adapter or self.options.torch_dtype != "float32")
            write_state(folder / TRAINING, tensors, self.optimizer.shard_spec, self.writers)
        if self.writers.rank:
            return
        if not any(folder.glob("*.safetensors")):
            raise Failed(f"No weights were written for checkpoint-{step}. Use the versions in constraints.txt.")
        if self.heritage:
            self.heritage.complete(folder, self.model, getattr(torch, self.options.torch_dtype))
        elif self.tokenizer is not None:
            save_tokenizer(self.tokenizer, folder)
        write_arguments(folder, self.options)
        finite = eval_loss if eval_loss is not None and math.isfinite(eval_loss) else None
        run = {"data": self.data_fingerprint, "started": self.started.isoformat(), "rows_per_step": self.rows_per_step}
        run |= {"writers": self.writers.size, "run_id": self.run_id, "timed": timed, **self.facts}
        if self.prompts is not None:
            np.save(folder / PROMPTS, self.prompts, allow_pickle=False)
        write_json(folder / STATE, {"global_step": step, "eval_loss": finite, **run})

    def _write_card(self, folder: Path) -> None:
        """Add a model card to the finished checkpoint. A failure here only gives a note: the checkpoint stays valid."""
        try:
            source = Source(self.options.model, self.model.config, self.tokenizer)
            text = Card.read(folder).text(isinstance(self.model, PeftModel), source.auto_class.__name__)
            (folder / CARD).write_text(text, "utf-8")
        except Exception as error:
            with suppress(OSError):
                (folder / CARD).unlink()
            notify(f"{folder.name} was saved, but has no model card: {first_line(error)}.")

    def _write_adapter(self, model: Any, folder: Path) -> None:
        """Save the adapter from its fp32 master weights. It is small, so the full precision costs little space."""
        masters = self._whole(self.optimizer.masters, torch.float32)
        if not self.writers.rank:
            # PEFT would not notice that the adapter which the run started from had embeddings of its own.
            whole = whole_tensors(model)
            frozen = ({} if self.options.is_divided else model.state_dict()) | whole
            embeddings = any(name.endswith("weight") for name in whole) or "auto"
            with swapped(model, "create_or_update_model_card", lambda _: None):  # PEFT's card is a blank form
                model.save_pretrained(folder, state_dict=frozen | masters, save_embedding_layers=embeddings)

    def _write_gathered(self, model: Any, folder: Path) -> None:
        """Gather and write a sharded model one layer at a time, so that no rank ever holds all of it."""
        room = sum(x.nbytes for x in self.optimizer.masters.values()) // 2  # half the memory that the gradients freed
        writer = WeightWriter(folder, model, max(room, _LEAST_FILE))
        for _, names in itertools.groupby(self.optimizer.parts, layer_of):
            tensors = self._whole(names)
            if not self.writers.rank:
                writer.add(tensors)
        if not self.writers.rank:
            saved = model.state_dict().keys()
            writer.add({name: buffer for name, buffer in model.named_buffers() if name in saved})
            writer.close()

    def _whole(self, names: Iterable[str], dtype: torch.dtype | None = None) -> dict[str, torch.Tensor]:
        """Gather the named tensors from their shards into the first rank's CPU memory. Other ranks return nothing.

        Every rank must call this. Without `dtype`, each tensor keeps its own dtype.
        """
        optimizer, shard_spec = self.optimizer, self.optimizer.shard_spec
        parts = ((name, optimizer.parts[name].to(dtype or shard_spec.partitions[name].dtype)) for name in names)
        wholes = ((name, shard_spec.whole(name, part, optimizer.device)) for name, part in parts)
        return {name: whole.cpu() for name, whole in wholes if not self.writers.rank}


def write_arguments(folder: Path, options: TrainOptions) -> None:
    versions = {"format_version": FORMAT_VERSION, "longspan_version": __version__}
    write_json(folder / ARGUMENTS, versions | options.model_dump(mode="json"))


def set_aside(paths: Iterable[Path]) -> None:
    """Move those `paths` that exist into a new `damaged-*` subfolder. All must be in the same run's folder."""
    if found := [path for path in paths if path.exists()]:
        aside = Path(tempfile.mkdtemp(prefix="damaged-", dir=found[0].parent))
        for path in found:
            path.rename(aside / path.name)


def read_checkpoint(folder: Path) -> Checkpoint:
    """Read a checkpoint's options and state. The caller must already have checked `folder` for damage."""
    arguments = json.loads((folder / ARGUMENTS).read_text())
    writer = arguments.pop("longspan_version")
    if arguments.pop("format_version") > FORMAT_VERSION:
        raise Refused(f"{folder} was written by longspan {writer} in a newer format. Upgrade longspan.")
    if not has_state(folder / TRAINING):
        raise Refused(f"{folder} was saved with --save_only_model and has no optimizer state. Start a new run.")
    arguments = migrated(arguments, folder)
    state = json.loads((folder / STATE).read_text())
    rows = state.get("rows_per_step") or TrainOptions(**arguments).rows_per_step  # only one-rank runs lack this key
    return Checkpoint(
        folder,
        state["global_step"],
        state["data"],
        datetime.fromisoformat(state["started"]),
        arguments,
        rows,
        state,
    )


def seal(folder: Path, ranks: Ranks) -> None:
    """Flush every file to disk and write the manifest. All `ranks` must call this, after all have finished writing."""
    # The model card is left out of the manifest, because users edit it before they publish.
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    # Merge all ranks' listings, because a network file system may be slow to show one rank the others' files.
    files = sorted({name for seen in ranks.gather(files) for name in seen} - {"README.md"})
    own = {name: file_facts(folder / name) for name in files[ranks.rank :: ranks.size]}
    for name in own:
        sync(folder / name)
    listed = dict(sorted(item for part in ranks.gather(own) for item in part.items()))
    if not ranks.rank:
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "files": listed})
        for path in [folder / MANIFEST, *(path for path in folder.rglob("*") if path.is_dir()), folder]:
            sync(path)
