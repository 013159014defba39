"""Deletes a run's old checkpoints. Checkpoints that another run wrote are never touched."""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

from longspan.options.output import OutputOptions
from longspan.runs.best import Metric, best_among, compared_after
from longspan.runs.names import STATE, checkpoints_in, step_of
from longspan.runs.owner import checkpoint_owner, read_object


def rotate(newest: Path, run_id: str, options: OutputOptions) -> None:
    """Delete older extra (`timed`) checkpoints, and the regular ones beyond `save_total_limit`.

    The latest regular checkpoint and the best checkpoint are always kept. If the validation rows or the loss changed
    when the run resumed, the best from before the change is kept too.
    """
    run = newest.parent
    own = [
        path for path in checkpoints_in(run) if checkpoint_owner(path) == run_id and step_of(path) <= step_of(newest)
    ]
    out_of_turn = [path for path in own if read_object(path / STATE).get("timed")]
    counted = [path for path in own if path not in out_of_turn]
    metric = Metric.named(options.metric_for_best_model, options.greater_is_better)
    bests = (best_among(run, alike, metric) for _, alike in itertools.groupby(own, compared_after))
    kept = {*counted[:1], *(best.checkpoint for best in bests if best)}
    doomed = [path for path in out_of_turn if path != newest and path not in kept]
    if limit := options.save_total_limit:
        doomed += [path for path in counted if path not in kept][max(0, limit - len(kept)) :]
    for path in doomed:
        with suppress(OSError):  # rename first, so that a kill cannot leave a half-deleted checkpoint-N
            shutil.rmtree(path.rename(path.with_name(f".partial-{path.name}")))
