"""The summary that a training run prints at start-up, before its weights load."""

import textwrap

from rich.text import Text

from longspan.dataset.sharing.saving import describe_saving, shares
from longspan.dataset.show import describe_lengths, describe_visuals, marked
from longspan.engine.hf.embed_and_head import steady_length
from longspan.models.tower import describe_parts
from longspan.objectives.base import objective_for
from longspan.options.prompting import PLAIN
from longspan.sizing.report import describe_kernels, describe_length, describe_store
from longspan.train.setup import Setup
from longspan.utils.devices import GIB
from longspan.utils.text import counted, printable


def summary(setup: Setup, ranks: int = 1) -> Text:
    options, placement, data, steps = setup.options, setup.placement, setup.data, setup.steps
    rows = {
        "model": f"{options.model} ({setup.source.config.model_type})",
        "device": f"{placement.device} ({placement.device_reason})",
        "dtype": f"{placement.dtype_name} ({placement.dtype_reason})",
    }
    if options.quant_bits:
        rows["dtype"] += f"; the layers' frozen weights are quantised to {options.quant_bits} bits"
    if ranks > 1:
        sequence = options.sequence_parallel_size
        backend = "NCCL" if placement.device.type == "cuda" else "gloo"
        rows["ranks"] = f"{ranks} = data {ranks // options.ranks_per_row} x sequence {sequence}"
        if options.tp_size > 1:
            rows["ranks"] += f" x tensor {options.tp_size}"
        rows["ranks"] += f" ({backend})"
    if options.shard != "none":
        what = "weights, gradients" if options.shard == "full" else "gradients"
        rows["shard"] = f"{what} and optimizer state are divided among {ranks // options.tp_size} ranks (FSDP2)"
    if setup.grid:
        rows["exchange"] = f"{setup.grid.grid} ({setup.grid.reason})"
    if setup.tiling:
        kernel, estimator, largest, liger = setup.tiling
        assert largest.choice
        longest, tile = int(data.train.lengths.max()), largest.choice.plan.tile_size
        reason = "auto: the fastest that fits the longest row" if options.tile_size == "auto" else "set by tile_size"
        rows["kernel"] = f"{kernel.kernel.name} ({kernel.reason})"
        if placement.device.type == "cuda" or liger.is_on:
            rows["liger"] = f"{'on' if liger.is_on else 'off'} ({liger.reason})"
        rows |= describe_kernels(estimator)
        rows["tile size"] = f"{tile} ({reason})"
        rows["memory"] = f"{estimator.machine.capacity / GIB:.1f} GiB ({estimator.machine.notes['device']}); "
        tree = setup.saving.largest_call if shares(options) and setup.saving.share < 1 else 0
        call = (
            f"the largest group of rows that share a prefix ({tree:,} tokens)" if tree > longest else "the longest row"
        )
        rows["memory"] += f"for {call}, {describe_store(largest)}"
        rows["length"] = describe_length(longest, options.sequence_parallel_size)
    else:
        rows["engine"] = "stock (the unmodified model, with gradient checkpointing)"
    rows |= objective_for(options).describe()
    if options.adapters and not setup.resumed:
        rows["adapter"] = f"starts from {options.adapters}"
    rows["layout"] = ", ".join(f"{name} ({count:,})" for name, count in data.found.tally.layouts.items())
    if prompts := _describe_prompting(setup):
        rows["template"] = prompts
    rows["training"] = describe_lengths(data.train)
    if data.visuals and setup.blueprint:
        rows["images"] = f"{describe_visuals(data.visuals)}; {describe_parts(setup.blueprint.skeleton)}"
    if data.validation:
        rows["validation"] = describe_lengths(data.validation)
    size = counted(min(steps.size, len(data.train)), options.objective.row_noun)
    rows["steps"] = f"{steps.total} in total, with up to {size} in each; epochs: {steps.epoch(steps.total):.3g}"
    steady = steady_length(setup.source.text)
    if sharing := describe_saving(setup.saving, options, steady, int(data.documents.lengths.max())):
        rows["sharing"] = sharing
    if setup.resumed:
        rows["resuming"] = f"after step {setup.resumed.step}, from {setup.resumed.folder}"
    rows["output"] = str(setup.folder)

    text = Text()
    for name, value in rows.items():
        text.append(f"{name:<12}", "bold").append(printable(value) + "\n")
    sample = data.documents[int(data.documents.trained.nonzero()[0][0])]
    reading = "it is scored at its end" if options.objective.has_head else "the text inside ⟦ ⟧ is trained on"
    text.append(f"{'sample row':<12}", "bold").append(f"{printable(sample.place)}; {reading}\n")
    return text.append(marked(sample, setup.source.tokenizer))


def _describe_prompting(setup: Setup) -> str | None:
    options, (template, system, thinks, _) = setup.options, setup.prompting
    if not template:
        return None
    if template == PLAIN:
        said = "none: messages are written as plain text"
    else:
        said = options.chat_template or f"from {'the checkpoint' if options.adapters or setup.resumed else 'the model'}"
    said += f"; system prompt {textwrap.shorten(system, 60)!r}" if system else ""
    return said + ("" if thinks is None else f"; thinking {'on' if thinks else 'off'}")
