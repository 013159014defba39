"""The reference model's log-probabilities (its "scores"), for preference tuning.

They are computed once, before the model to be trained is loaded, and are then kept in the cache.
"""

import gc
import hashlib
import json
import math
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from longspan.batch.row import Row
from longspan.dataset.cache_folder import REFERENCES, cache_folder
from longspan.dataset.rows import Numbers, Rows
from longspan.dataset.sharing.saving import rules_for, shares
from longspan.engine.hf.embed_and_head import rope_class
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.launch.world import World
from longspan.models.blueprint import Blueprint
from longspan.models.build import load_model
from longspan.models.compact import is_compact
from longspan.models.frozen import reference_blueprint
from longspan.models.stored import tensor_files, written_config
from longspan.objectives.scoring import KEY_BYTES, Scorer, row_key
from longspan.options.schema import WorkloadOptions
from longspan.parallel.layout import Layout
from longspan.runs.names import INPUTS
from longspan.sizing.estimate import Estimator
from longspan.sizing.reference import reference_estimator
from longspan.train.checkpoints.checkpoint import Checkpoint
from longspan.utils.errors import Failed, Refused, first_line
from longspan.utils.notices import notify
from longspan.utils.terminal import Terminal, progress_bar
from longspan.utils.text import counted

_RECORD = struct.Struct(f"<{KEY_BYTES}sd")  # a row's key and its score; in the file, a 4-byte CRC follows
_PART_ROWS, _PART_TOKENS = 256, 2**22  # limits for each data-parallel group on what is scored between two saves
_ROUNDING = ("torch_dtype", "quant_bits", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "rope_scaling")


@dataclass(frozen=True)
class ReferenceJob:
    policy: Blueprint
    estimator: Estimator | None  # None for the stock engine
    layout: Layout
    world: World
    terminal: Terminal

    def run(
        self, wanted: Sequence[tuple[Rows, Numbers]], resumed: Checkpoint | None
    ) -> tuple[Path, dict[bytes, float]]:
        """Score the `wanted` rows. Returns the cache file of the scores, and the scores by row key.

        If every score is already in the cache or in the run's folder, a resumed run does not need the reference model's
        files.
        """
        world = self.world
        name = (resumed and resumed.reference) or self._names[0]
        path = cache_folder(self.policy.options.dataset_cache_dir) / REFERENCES / name
        known = {}
        if world.leads:
            known = _read(path)
            kept = _read(resumed.folder.parent / INPUTS / name) if resumed else {}
            if expired := {key: score for key, score in kept.items() if key not in known}:
                _append(path, expired)
            known |= expired
        known = world.everyone.gather(known)[0]
        missing = [(rows, self._missing(rows, numbers, known)) for rows, numbers in wanted]
        if total := sum(len(numbers) for _, numbers in missing):
            blueprint = self._blueprint
            if set(self._names) != {name}:
                raise Refused(
                    f"The reference model, {_describe(blueprint.options)}, is not the one that this run began with, "
                    "or differs between the machines. Restore it, or start a new run."
                )
            start = time.perf_counter()
            for found in self._scores(blueprint, missing, total):
                known |= found
                if world.leads:
                    _append(path, found)
            gc.collect()
            torch.cuda.empty_cache()
            seconds = time.perf_counter() - start
            self.terminal.say(f"The reference has scored {counted(total, 'row')} in {seconds:,.1f} s.")
        return path, known

    @cached_property
    def _blueprint(self) -> Blueprint:
        return reference_blueprint(self.policy)

    @cached_property
    def _names(self) -> list[str]:
        """For each machine, the cache file name that its copy of the reference model hashes to."""
        own = None if self.world.rank_info.local_rank else identity_of(self._blueprint)
        return list(filter(None, self.world.everyone.gather(own)))

    def _missing(self, rows: Rows, numbers: Numbers, known: dict[bytes, float]) -> Numbers:
        """The numbers of the rows that have no score yet, ordered so that rows with a shared prefix are adjacent."""
        if known:
            numbers = numbers[[any(row_key(x) not in known for x in _documents(rows[at])) for at in numbers]]
        return numbers[np.argsort(rows.groups[numbers], kind="stable")] if len(numbers) else numbers

    def _scores(
        self, blueprint: Blueprint, missing: Sequence[tuple[Rows, Numbers]], total: int
    ) -> Iterator[dict[bytes, float]]:
        options, world, layout, rules = blueprint.options, self.world, self.layout, None
        estimator = self.estimator and reference_estimator(self.estimator, blueprint)
        model, _ = load_model(
            blueprint.source,
            options,
            blueprint.placement,
            layout,
            quiet=not world.leads,
            parallelism=Parallelism.for_training(layout, blueprint.grid),
            budget=estimator.budget if estimator else None,
            trains=False,
        )
        if estimator and shares(options):
            fits = partial(estimator.holds_tree, ranks=world.everyone)
            rules = rules_for(options, partial(rope_class, blueprint.source.text), fits)
        score, done = Scorer(model, options, world, layout, rules), 0
        with progress_bar(self.terminal.console, f"scoring with {_describe(options)}") as bar:
            for rows, numbers in missing:
                size = layout.data_size * max(1, min(_PART_ROWS, _PART_TOKENS // int(rows.lengths.max(initial=1))))
                for start in range(0, len(numbers), size):
                    part = [rows[at] for at in numbers[start : start + size]]
                    both = [each for row in part for each in (row, row.mismatched) if each is not None]
                    found = score(both, lambda share: bar.report((done + share * len(part)) / total))  # noqa: B023
                    if not all(map(math.isfinite, found.values())):
                        raise Failed(
                            "The reference model's log-probabilities are not finite. Avoid --torch_dtype float16."
                        )
                    done += len(part)
                    yield found


def _documents(row: Row) -> list[Row]:
    return row.documents() + ([] if row.mismatched is None else [row.mismatched])


def _describe(options: WorkloadOptions) -> str:
    return options.model + (f" with {options.adapters}" if options.adapters else "")


def identity_of(blueprint: Blueprint) -> str:
    """A hash of everything that the reference model's scores depend on.

    Every weight is read, because two fine-tunes of a model may differ in only a few.
    """
    source, options = blueprint.source, blueprint.options
    facts = [written_config(source.name, source.revision), *(getattr(options, name) for name in _ROUNDING)]
    if options.quant_bits and is_compact(blueprint.skeleton, source.config, options):
        facts.append(options.quant_experts)  # added only for these models, so other models' hashes do not change
    files = sorted(set(map(Path, tensor_files(source.name, source.revision).values())))
    if not files:
        files, facts = sorted(Path(source.name).glob("*.bin")), [*facts, source.revision]
    for path in [*files, *(sorted(Path(options.adapters).glob("adapter_*")) if options.adapters else ())]:
        with path.open("rb") as file:
            facts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _read(path: Path) -> dict[bytes, float]:
    """Read the scores in a cache file. A damaged record is skipped, so its row is scored again."""
    content, size = b"", _RECORD.size + 4
    with suppress(OSError):
        content = path.read_bytes()
        path.touch()  # the file expires 30 days after its last use
    records = (content[start : start + size] for start in range(0, len(content) - size + 1, size))
    return dict(_RECORD.unpack(record[:-4]) for record in records if _sealed(record[:-4]) == record)


def _append(path: Path, scores: dict[bytes, float]) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")), path.open("ab") as file:
            file.write(bytes(-file.tell() % (_RECORD.size + 4)))  # pad out a record that was only half written
            file.write(b"".join(_sealed(_RECORD.pack(*each)) for each in scores.items()))
    except (OSError, NotImplementedError) as error:
        notify(f"Cannot cache the reference model's scores in {path.parent} ({first_line(error)}).")


def _sealed(record: bytes) -> bytes:
    return record + zlib.crc32(record).to_bytes(4, "little")
