"""One rank's work in `longspan eval`: run each task on the model, and then on the --compare model if there is one."""

import gc
import json
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from longspan.evaluation.held_out import find_held_out
from longspan.evaluation.loaded import load, session
from longspan.evaluation.results import draw_plots, show_tables
from longspan.evaluation.tasks import TASKS, Task
from longspan.evaluation.trained import Trained, find_trained
from longspan.launch.world import World
from longspan.options.evaluation import EvalOptions
from longspan.options.resolve import check_command_values
from longspan.options.schema import SftOptions, TrainOptions
from longspan.runs.stored import trained_prompts
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import check_new_folder, user_path, write_result
from longspan.utils.notices import notify
from longspan.utils.terminal import Terminal, progress_bar

# These flags describe the first model, not the measurement, so the --compare model does not get them.
_FIRST_ONLY = {"model", "model_revision", "rope_scaling", "max_model_len", "chat_template"}
_FIRST_ONLY |= {"quant_bits", "quant_experts"}
_DOING = {"loss": "measuring the loss", "answers": "answering the questions", "needle": "asking for the needles"}


def run_job(given: dict[str, Any], world: World) -> dict[str, Any]:
    terminal = Terminal(quiet=not world.leads, stderr=True)
    with terminal.showing_notices():
        own, asked = check_command_values(given, EvalOptions)
        with paths_checked():
            name = asked.output_dir or f"eval/{time.strftime('%Y%m%d-%H%M%S')}"
            folder = check_new_folder(name) if world.leads else Path()
            first, only = find_trained("eval", own.adapters, asked), None
            if own.tasks != ["needle"] and (held_out := find_held_out(first, asked)):
                if not asked.dataset:
                    notify("Measuring on the run's own validation rows.")
                asked = SftOptions(**held_out.flags | asked.given).updated(split_dataset_ratio=0)
                first, only = find_trained("eval", own.adapters, asked), held_out.prompts
            names = _task_names(own, bool(asked.val_dataset or asked.dataset))
            models = {first.name: first} | (_other(own.compare, first, asked) if own.compare else {})
            if limit := min(filter(None, (each.limit for each in models.values())), default=None):
                models = {label: each.within(limit) for label, each in models.items()}  # so both get the same rows
            tasks = {label: {x: TASKS[x](each, own, only) for x in names} for label, each in models.items()}
        result: dict[str, Any] = {}
        try:
            for label, each in models.items():
                terminal.say(f"Measuring {label if label.startswith(each.name) else f'{each.name} ({label})'}")
                found = {"model": label} | _measure(each, tasks[label], world, terminal)
                result |= {"compared": found} | _agreement(result, found) if result else found
        finally:  # write the first model's results even if the second model fails
            if result and world.leads:
                _publish(result, folder, own.json_file, terminal)
    return result


def _task_names(own: EvalOptions, has_data: bool) -> list[str]:
    with_data = ["loss", "answers"] if own.compare else ["loss"]
    names = list(dict.fromkeys(own.tasks or (with_data if has_data else ["needle"])))
    if not has_data and names != ["needle"]:
        raise Refused("The tasks loss and answers need data. Add --val_dataset, or use --tasks needle.")
    if "needle" not in names and (idle := sorted(x for x in own.model_fields_set if x.startswith(("needle", "hay")))):
        notify(f"--{idle[0]} has no effect without --tasks needle.")
    return names


def _publish(result: dict[str, Any], folder: Path, json_file: str | None, terminal: Terminal) -> None:
    show_tables(Terminal(), result)
    if (tokens := result.get("compared", result).get("tokens")) != result.get("tokens"):
        notify(
            f"The two models' losses are means over {result['tokens']:,} and {tokens:,} tokens, "
            "so they are not comparable."
        )
    folder.mkdir(parents=True, exist_ok=True)
    write_result(str(folder / "eval.json"), [text := json.dumps(result, indent=2) + "\n"])
    draw_plots(result, folder)
    if json_file:
        write_result(json_file, [text])
    terminal.say(f"Results and plots: {folder}", "bold")


def _other(name: str, first: Trained, asked: TrainOptions) -> dict[str, Trained]:
    if name == "base":
        if not first.adapter:
            raise Refused(
                "--compare base needs an adapter, and this is a full model. Give --compare the other model's name."
            )
        return {"base model": replace(first, adapter=None)}
    if name == "stock":
        return {"stock engine": replace(first, blueprint=first.blueprint.with_options(engine="stock"))}
    is_folder = user_path(name).is_dir()
    flags = asked.model_dump(exclude_unset=True, exclude=_FIRST_ONLY) | ({} if is_folder else {"model": name})
    other = find_trained("eval", name if is_folder else None, SftOptions.model_validate(flags))
    return {f"{other.name} (again)" if other.name == first.name else other.name: other}


def _measure(trained: Trained, tasks: dict[str, Task], world: World, terminal: Terminal) -> dict[str, Any]:
    gc.collect()  # free the previous model
    result: dict[str, Any] = {}
    with session(trained):
        loaded = load(trained, world)
        for name, task in tasks.items():
            with progress_bar(terminal.console, _DOING[name], task.size) as bar:
                bar.report(0)
                found = task.run(loaded, bar.report)
            result |= found if name == "loss" else {name: found}
    if prompts := next((task.prompts for task in tasks.values() if task.prompts), None):
        result |= {"rows": len(prompts), "rows_trained_on": _trained_on(trained, prompts)}
    if replies := _replies(result):
        result["first_token_seconds"] = statistics.fmean(each["first_token_seconds"] for each in replies)
        if cut := sum(each["finish_reason"] == "length" for each in result.get("answers", {}).get("replies", ())):
            notify(
                f"{cut:,} of the replies were cut off at the token limit. For longer replies, raise --max_new_tokens."
            )
    return result


def _trained_on(trained: Trained, prompts: list[int]) -> int | None:
    """How many of `prompts` the model was trained on, or None if it has no record of them (an export has none)."""
    folder = trained.adapter or Path(trained.blueprint.source.name)
    known = trained_prompts(folder)
    return None if known is None else int(np.isin(prompts, known).sum())


def _replies(result: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for task in ("answers", "needle") for each in result.get(task, {}).get("replies", ())]


def _agreement(first: dict[str, Any], second: dict[str, Any]) -> dict[str, float]:
    """The fraction of prompts to which both models gave the same reply. A row that either skipped does not count."""

    def by_prompt(result: dict[str, Any]) -> dict[Any, str]:
        return {each.get("source") or (each["code"], each["depth"]): each["response"] for each in _replies(result)}

    ours, theirs = by_prompt(first), by_prompt(second)
    same = [ours[prompt] == theirs[prompt] for prompt in ours.keys() & theirs.keys()]
    return {"agreement": statistics.fmean(same)} if same else {}
