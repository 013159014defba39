"""What a run says about itself before its weights load."""

import statistics
from collections.abc import Sequence

import numpy as np
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from longspan.data.row import Row
from longspan.devices import GIB
from longspan.engine.stream import IGNORE
from longspan.plan.report import describe_store
from longspan.text import counted, printable
from longspan.train.setup import Setup

_EDGE_TOKENS = 24  # shown at each end of a long stretch
_EDGE_STRETCHES = 3  # shown at each end of a long conversation


def summary(setup: Setup, ranks: int = 1) -> Text:
    options, placement, data, steps = setup.options, setup.placement, setup.data, setup.steps
    rows = {
        "model": f"{options.model} ({setup.source.config.model_type})",
        "device": f"{placement.device} ({placement.device_reason})",
        "dtype": f"{placement.dtype_name} ({placement.dtype_reason})",
    }
    if options.quant_bits:
        rows["dtype"] += f"; the layers' frozen weights in {options.quant_bits} bits"
    if ranks > 1:
        sequence = options.sequence_parallel_size
        backend = "NCCL" if placement.device.type == "cuda" else "gloo"
        rows["ranks"] = f"{ranks} = data {ranks // sequence} x sequence {sequence} ({backend})"
    if setup.grid:
        rows["exchange"] = f"{setup.grid.grid} ({setup.grid.reason})"
    if setup.tiling:
        kernel, estimator, largest = setup.tiling
        assert largest.choice
        longest, tile = max(map(len, data.train)), largest.choice.settings.tile_size
        reason = "auto: the fastest that fits the longest row" if options.tile_size == "auto" else "set by tile_size"
        rows["kernel"] = f"{kernel.kernel.name} ({kernel.reason})"
        rows["tile size"] = f"{tile} ({reason})"
        rows["memory"] = f"{estimator.machine.capacity / GIB:.1f} GiB ({estimator.machine.notes['device']}); "
        rows["memory"] += f"for the longest row {describe_store(largest)}"
        shard = min(tile, -(-longest // options.sequence_parallel_size))
        rows["length"] = f"seq_len={longest} → shard_len={shard} (the longest row, and what a layer sees at once)"
    else:
        rows["engine"] = "stock (the plain model with checkpointing)"
    rows["training"] = _lengths(data.train)
    if data.validation:
        rows["validation"] = _lengths(data.validation)
    size = counted(min(steps.size, len(data.train)), "row")
    rows["steps"] = f"{steps.total} of up to {size}; epochs: {steps.epoch(steps.total):.3g}"
    if setup.resumed:
        rows["resuming"] = f"after step {setup.resumed.step}, from {setup.resumed.folder}"
    rows["output"] = str(setup.folder)

    text = Text()
    for name, value in rows.items():
        text.append(f"{name:<12}", "bold").append(printable(value) + "\n")
    sample = next(row for row in data.train if row.trained)
    text.append(f"{'one row':<12}", "bold").append(f"{printable(sample.place)}, trained on what is in ⟦ ⟧\n")
    return text.append(marked(sample, setup.source.tokenizer))


def marked(row: Row, tokenizer: PreTrainedTokenizerBase | None) -> Text:
    """The row on one line with its trained stretches marked, and the middle of long ones left out."""

    def decoded(ids: Sequence[int]) -> str:
        if len(ids) > 3 * _EDGE_TOKENS:
            head, tail = decoded(ids[:_EDGE_TOKENS]), decoded(ids[-_EDGE_TOKENS:])
            return f"{head} … {len(ids) - 2 * _EDGE_TOKENS:,} tokens … {tail}"
        words = " ".join(map(str, ids)) if tokenizer is None else tokenizer.decode(ids)
        return printable(words).replace("\n", "\\n")

    trained = row.labels != IGNORE
    edges = np.flatnonzero(np.diff(trained)) + 1
    stretches = [
        Text(f"⟦{decoded(ids.tolist())}⟧", "green") if mask[0] else Text(decoded(ids.tolist()), "dim")
        for ids, mask in zip(np.split(row.ids, edges), np.split(trained, edges), strict=True)
    ]
    if len(stretches) > 2 * _EDGE_STRETCHES:
        stretches[_EDGE_STRETCHES:-_EDGE_STRETCHES] = [Text(" … ", "dim")]
    return Text().join(stretches)


def _lengths(rows: Sequence[Row]) -> str:
    lengths = [len(row) for row in rows]
    return (
        f"{counted(len(rows), 'row')} of {min(lengths):,} to {max(lengths):,} tokens, median "
        f"{statistics.median_low(lengths):,}; {sum(row.trained for row in rows):,} of {sum(lengths):,} tokens labelled"
    )
