"""One rank's work in `longspan eval`: run each task on the model, and then on the --compare model if there is one."""

import gc
import json
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from longspan.commands import classify
from longspan.evaluation.answers import JUDGE, summarised
from longspan.evaluation.differences import compare
from longspan.evaluation.held_out import find_held_out, is_of_preferences
from longspan.evaluation.judge import check_judge, grade_all
from longspan.evaluation.loaded import load, session
from longspan.evaluation.plots import draw_plots
from longspan.evaluation.report import report
from longspan.evaluation.tables import headline, tables
from longspan.evaluation.tasks import TASKS, Task
from longspan.evaluation.trained import Trained, find_trained
from longspan.launch.world import World
from longspan.options.evaluation import EvalOptions
from longspan.options.resolve import check_command_values
from longspan.options.schema import LengthOptions, SftOptions, TrainOptions
from longspan.utils.errors import Failed, Refused, paths_checked
from longspan.utils.files import check_new_folder, user_path, write_result
from longspan.utils.notices import notify
from longspan.utils.terminal import Terminal, progress_bar

# These flags describe the first model, not the measurement, so the --compare model does not get them.
_FIRST_ONLY = {"model", "model_revision", "rope_scaling", "max_model_len", "chat_template"}
_FIRST_ONLY |= {"quant_bits", "quant_experts"}
# The judge gets only the flags about where models come from and how they run.
_JUDGE_GETS = {"use_hf", "trust_remote_code", "torch_dtype", "sequence_parallel_size", *LengthOptions.model_fields}
_DOING = {"loss": "measuring the loss", "answers": "answering the questions", "needle": "asking for the needles"}


def run_job(given: dict[str, Any], world: World) -> dict[str, Any]:
    terminal, notes = Terminal(quiet=not world.leads, stderr=True), list[str]()
    with terminal.showing_notices(notes.append):
        own, asked = check_command_values(given, EvalOptions)
        with paths_checked():
            name = asked.output_dir or f"eval/{time.strftime('%Y%m%d-%H%M%S')}"
            folder = check_new_folder(name) if world.leads else Path()
            first, only = find_trained("eval", own.adapters, asked), None
            if own.tasks != ["needle"] and (held_out := find_held_out(first, asked)):
                if not asked.dataset:
                    notify("Measuring on the run's own validation rows.")
                asked = SftOptions(**held_out.flags | asked.given)
                first, only = find_trained("eval", own.adapters, asked), held_out.prompts
        if first.blueprint.source.is_classifier:
            return classify.evaluate(first, own, only, folder, world, terminal)
        with paths_checked():
            names = _task_names(own, bool(asked.val_dataset or asked.dataset))
            models = {first.name: first} | (_other(own.compare, first, asked) if own.compare else {})
            if is_of_preferences(first):
                models = {label: replace(each, reads_preferences=True) for label, each in models.items()}
            if limit := min(filter(None, (each.limit for each in models.values())), default=None):
                models = {label: each.within(limit) for label, each in models.items()}  # so both get the same rows
            tasks = {label: {x: TASKS[x](each, own, only) for x in names} for label, each in models.items()}
            judge = _named("--judge_model", own.judge_model, asked, include=_JUDGE_GETS) if own.judge_model else None
        if judge:  # now, and not after hours of replies
            terminal.say(f"Checking the judge, {judge.name}")
            with session(judge):
                check_judge(load(judge, world))
        measured: list[dict[str, Any]] = []
        try:
            for label, each in models.items():
                terminal.say(f"Measuring {label if label.startswith(each.name) else f'{each.name} ({label})'}")
                measured.append({"model": label} | _measure(each, tasks[label], world, terminal))
            if judge:
                _grade(judge, [each["answers"] for each in measured], world, terminal)
                measured[0]["judge_model"] = judge.name
        finally:  # write the first model's results even if the second model or the judge fails
            result = _joined(*measured) if measured else {}
            if result and world.leads:
                _publish(result, folder, own.json_file, notes, terminal)
        for found in measured:
            for failure in found.get("answers", {}).get("failures", {}).values():
                raise Failed(f"{failure} The replies and their other scores are saved.")
    return result


def _task_names(own: EvalOptions, has_data: bool) -> list[str]:
    scoring = ["answers"] if own.metrics or own.judge_model else []
    usual = ["loss", "answers"] if own.compare else ["loss"]
    names = list(dict.fromkeys([*(own.tasks or (usual if has_data else ["needle"])), *scoring]))
    if not has_data and names != ["needle"]:
        raise Refused("The tasks loss and answers need data. Add --val_dataset, or use only --tasks needle.")
    if JUDGE in own.metrics and not own.judge_model:
        raise Refused("--metrics judge needs a model that grades the replies. Add --judge_model.")
    if "needle" not in names and (idle := sorted(x for x in own.model_fields_set if x.startswith(("needle", "hay")))):
        notify(f"--{idle[0]} has no effect without --tasks needle.")
    return names


def _other(name: str, first: Trained, asked: TrainOptions) -> dict[str, Trained]:
    if name == "base":
        if not first.adapter:
            raise Refused(
                "--compare base needs an adapter, and this is a full model. Give --compare the other model's name."
            )
        return {"base model": replace(first, adapter=None)}
    if name == "stock":
        return {"stock engine": replace(first, blueprint=first.blueprint.with_options(engine="stock"))}
    asked = asked.updated(read_pdf=first.blueprint.options.read_pdf)  # so that both read the same documents
    other = _named("--compare", name, asked, exclude=_FIRST_ONLY)
    return {f"{other.name} (again)" if other.name == first.name else other.name: other}


def _named(flag: str, name: str, asked: TrainOptions, **which: Any) -> Trained:
    """Find a further checkpoint or model. `which` is the flags to `include` or `exclude`."""
    is_folder = user_path(name).is_dir()
    flags = asked.model_dump(exclude_unset=True, **which) | ({} if is_folder else {"model": name})
    try:
        return find_trained("eval", name if is_folder else None, SftOptions.model_validate(flags))
    except Refused as error:
        raise Refused(f"{flag}: {str(error).replace(' as --model', f' as {flag}')}") from error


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
        result |= {"rows": len(prompts), "rows_trained_on": trained.count_seen(prompts)}
    if replies := [each for task in ("answers", "needle") for each in result.get(task, {}).get("replies", ())]:
        result["first_token_seconds"] = statistics.fmean(each["first_token_seconds"] for each in replies)
        if cut := sum(each["finish_reason"] == "length" for each in result.get("answers", {}).get("replies", ())):
            notify(
                f"{cut:,} of the replies of {Path(trained.name).name} were cut off at the token limit. "
                "For longer replies, raise --max_new_tokens."
            )
    return result


def _grade(judge: Trained, answers: list[dict[str, Any]], world: World, terminal: Terminal) -> None:
    gc.collect()  # free the previous model
    terminal.say(f"Grading with {judge.name}")
    count = sum(len(each["replies"]) for each in answers)
    with session(judge):
        loaded = load(judge, world)
        with progress_bar(terminal.console, "grading the replies", count) as bar:
            grade_all(loaded, answers, bar.report)


def _joined(*measured: dict[str, Any]) -> dict[str, Any]:
    both = [each["answers"] for each in measured if "answers" in each]
    first, *others = (each | {"answers": summarised(each["answers"], both)} if both else each for each in measured)
    return first | {"compared": others[0]} | compare(first, others[0]) if others else first


def _publish(result: dict[str, Any], folder: Path, json_file: str | None, notes: list[str], terminal: Terminal) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_result(str(folder / "eval.json"), [text := json.dumps(result, indent=2) + "\n"])
    if json_file:
        write_result(json_file, [text])
    if "compared" in result and "loss" in result and "loss" not in result["differences"]:
        notify(
            f"The two models' losses are means over different tokens ({result['tokens']:,} and "
            f"{result['compared']['tokens']:,}), so they are not comparable."
        )
    for plot in (plots := list(draw_plots(result))):
        (folder / plot.file).write_bytes(plot.png)
    write_result(str(folder / "report.html"), [report(result, plots, notes)])
    stdout = Terminal()
    for table in tables(result):
        stdout.say(table.title, "bold")
        stdout.table(table.heads, table.rows)
    if verdict := headline(result):
        stdout.say(verdict, "bold")
    elif "loss" in result and not result.keys() & {"answers", "compared"}:
        terminal.say(
            "To score the replies, add --tasks loss answers. To see what an adapter changed, add --compare base."
        )
    terminal.say(f"Results, plots and report.html: {folder}", "bold")
