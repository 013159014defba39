"""Runs one tracker's client in its own process: `python -m longspan.train.reporting.clients NAME`.

The process reads JSON lines from stdin: first a description of the run, then its metrics, and last how the run ended.
It writes back where the tracker shows the run (such as a URL), or an error.
"""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from longspan.utils.errors import first_line

_PROJECT = "longspan"


class Run(NamedTuple):
    id: str
    name: str
    project: str | None
    folder: str
    config: dict[str, Any]


class Wandb:
    def __init__(self, run: Run) -> None:
        import wandb

        self._run = wandb.init(
            id=run.id,
            resume="allow",
            name=run.name,
            project=run.project or os.environ.get("WANDB_PROJECT") or _PROJECT,
            dir=os.environ.get("WANDB_DIR") or run.folder,
            config=run.config,
            allow_val_change=True,
            # Otherwise wandb would upload this process's paths and the working folder's git details.
            settings=wandb.Settings(x_disable_meta=True, disable_git=True, disable_code=True, console="off"),
        )
        # Plot against our step: a resumed run repeats the steps after its checkpoint, and wandb's step cannot go back.
        self._run.define_metric("*", step_metric="train/global_step")
        self.place = self._run.settings.sync_dir if self._run.offline else self._run.url

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"train/global_step": step})

    def finish(self, ending: str) -> None:
        self._run.finish(exit_code={"finished": 0, "stopped": 255, "failed": 1}[ending])


class Swanlab:
    def __init__(self, run: Run) -> None:
        import swanlab

        self._run = swanlab.init(
            id=run.id,
            resume="allow",
            name=run.name,
            project=run.project or os.environ.get("SWANLAB_PROJ_NAME") or _PROJECT,
            log_dir=os.environ.get("SWANLAB_LOG_DIR") or f"{run.folder}/swanlog",
            config=run.config,
            # These probes would upload local paths.
            settings=swanlab.Settings(probe=swanlab.Settings.Probe(runtime=False, git=False, swanlab=False)),
        )
        self.place = self._run.url if self._run.mode == "online" else str(self._run.dir)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def finish(self, ending: str) -> None:
        self._run.finish({"finished": "success", "stopped": "aborted", "failed": "crashed"}[ending])


class Mlflow:
    """MLflow's client. The MLflow server chooses a run's id itself, so longspan's id is stored as a tag."""

    def __init__(self, run: Run) -> None:
        import mlflow

        mlflow.set_experiment(run.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT)
        earlier = mlflow.search_runs(filter_string=f"tags.longspan_id = '{run.id}'", output_format="list")
        if earlier:  # a resumed run keeps its first parameters, because MLflow does not let them change
            active = mlflow.start_run(earlier[0].info.run_id)
        else:
            tags = {"longspan_id": run.id, "mlflow.source.name": "longspan"}  # the default name is this file's path
            active = mlflow.start_run(run_name=run.name, tags=tags)
            mlflow.log_params(run.config)
        self._mlflow, self.place = mlflow, f"run {active.info.run_id}"

    def log(self, step: int, values: dict[str, float]) -> None:
        self._mlflow.log_metrics(values, step=step)

    def finish(self, ending: str) -> None:
        self._mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[ending])


_CLIENTS: dict[str, type[Wandb | Swanlab | Mlflow]] = {"wandb": Wandb, "swanlab": Swanlab, "mlflow": Mlflow}


def serve(name: str, lines: Iterator[dict[str, Any]], answers: TextIO) -> None:
    """Pass `lines` on to the tracker. If they stop without an "ending" line, the run was killed: report a failure."""
    try:
        client, ending = _CLIENTS[name](Run(**next(lines))), "failed"
        print(json.dumps({"place": client.place}), file=answers, flush=True)
        for line in lines:
            if "ending" in line:
                ending = line["ending"]
            else:
                client.log(line["step"], line["values"])
        client.finish(ending)
    except Exception as error:
        print(json.dumps({"error": first_line(error)}), file=answers, flush=True)
        raise


def _take_pipes() -> tuple[TextIO, TextIO]:
    """Return private copies of stdin and stdout, and redirect the originals.

    After this, a client that prompts for an API key reads nothing, and whatever it prints goes to the tracker's log.
    """
    pipes = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return pipes


if __name__ == "__main__":
    received, sent = _take_pipes()
    serve(sys.argv[1], map(json.loads, received), sent)
