"""The last lines that a run prints: why it ended, and which checkpoint to use."""

from pathlib import Path

from longspan.launch.world import World
from longspan.runs.best import best_among
from longspan.runs.names import checkpoints_in, step_of
from longspan.train.cadence import Cadence
from longspan.utils.notices import notify
from longspan.utils.terminal import Terminal
from longspan.utils.text import counted


def conclude(last: Path, cadence: Cadence, terminal: Terminal, world: World, overlap: str | None = None) -> Path:
    """Print the closing lines. Returns `last`, or the best checkpoint if `load_best_model_at_end` is set."""
    options, metric, run = cadence.options, cadence.metric, last.parent
    best = world.everyone.gather(best_among(run, checkpoints_in(run), metric) if world.leads else None)[0]
    if step_of(last) < cadence.total:
        validations = counted(options.early_stop_interval or 0, "validation")
        why = f"{metric.key} has not improved for {validations}" if cadence.has_stalled else "a callback asked for it"
        terminal.say(f"Ended early, after step {step_of(last)} of {cadence.total}: {why}.")
    best_step = metric.best_step(cadence.scores)
    if best and best_step and cadence.scores[best_step] != best.score:
        score = cadence.scores[best_step]
        notify(f"Step {best_step} had the best {metric.key}, {score:.4f}, and has no checkpoint here.")
    if best:
        terminal.say(f"Best checkpoint: {best.checkpoint} ({best.figure})", "bold")
        if overlap:
            terminal.note(overlap)  # repeat the warning that validation overlaps training, next to the score
    result = best.checkpoint if best and options.load_best_model_at_end else last
    terminal.say(f"Done. Checkpoint: {result}", "bold")
    return result
