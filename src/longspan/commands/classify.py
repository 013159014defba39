"""`infer` and `eval` for a classifier or a reward model, which give scores and no replies."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from longspan.batch.row import BadRow
from longspan.dataset.formats.read import Document, read_documents
from longspan.dataset.oversize import FarOver
from longspan.dataset.rows import Stored
from longspan.evaluation.classes import all_logits, answer_of, load_head, measured, read_rows, tables
from longspan.evaluation.loaded import session
from longspan.evaluation.trained import Trained
from longspan.launch.world import World
from longspan.objectives.classification import input_of, scored_row
from longspan.options.commands import InferOptions
from longspan.options.evaluation import EvalOptions
from longspan.options.heads import is_reward_model
from longspan.options.idle import notify_idle
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import write_result
from longspan.utils.terminal import Terminal, progress_bar
from longspan.utils.text import counted

_OF_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "num_return_sequences")


def infer(trained: Trained, own: InferOptions, path: Path | None, world: World, terminal: Terminal) -> dict[str, Any]:
    """Classify a data set into the file `path`, or else one text. On all but the main process, `path` is None."""
    notify_idle(own, [(True, _OF_SAMPLING, "on a model that writes no reply")])
    options = trained.blueprint.options
    if own.prompt is not None or own.file or not (options.val_dataset or options.dataset):
        row = scored_row(_tokens(trained, own))
        with session(trained):
            answer = answer_of(load_head(trained, world).logits([row]), options)
        Terminal(quiet=not world.leads).say(json.dumps(answer["label"], ensure_ascii=False).strip('"'))
        likeliest = sorted(answer.get("probabilities", {}).items(), key=lambda each: -each[1])[:5]
        terminal.say("; ".join([f"{counted(len(row), 'token')} read", *(f"{x} {p:.1%}" for x, p in likeliest)]), "dim")
        return answer
    with paths_checked():
        rows = read_rows(trained, is_labelled=False)
    logits = _logits(trained, rows, world, terminal)
    if path:
        answers = (answer_of(each, options) | {"source": rows.place(at)} for at, each in enumerate(logits))
        write_result(str(path), (json.dumps(answer) + "\n" for answer in answers))
    terminal.say(f"Done. The scores of {counted(len(rows), 'row')}: {path}", "bold")
    return world.everyone.gather({"result_path": str(path), "rows": len(rows)})[0]


def evaluate(
    trained: Trained, own: EvalOptions, only: set[int] | None, folder: Path, world: World, terminal: Terminal
) -> dict[str, Any]:
    """Measure the model on labelled rows. If `only` is given, it has the prompt hashes of the rows to take."""
    options = trained.blueprint.options
    for name in sorted(own.model_fields_set - {"adapters", "json_file"}):
        raise Refused(f"{trained.name} writes no replies, and is measured against the labels. Leave out --{name}.")
    if not (options.val_dataset or options.dataset):
        raise Refused("A classifier or a reward model is measured on labelled rows. Add --val_dataset.")
    with paths_checked():
        rows = read_rows(trained, is_labelled=True, only=only)
    result = {"model": trained.name, "rows_trained_on": trained.count_seen(rows.column("prompt").tolist())}
    result |= measured(rows, _logits(trained, rows, world, terminal), options)
    if world.leads:
        folder.mkdir(parents=True, exist_ok=True)
        for name in filter(None, [str(folder / "eval.json"), own.json_file]):
            write_result(name, [json.dumps(result, indent=2) + "\n"])
        stdout = Terminal()
        for table in tables(result):
            stdout.say(table.title, "bold")
            stdout.table(table.heads, table.rows)
        terminal.say(f"Results, with each row's answer: {folder / 'eval.json'}", "bold")
    return result


def _logits(trained: Trained, rows: Stored, world: World, terminal: Terminal) -> list[Tensor]:
    with session(trained):
        head = load_head(trained, world)
        with progress_bar(terminal.console, "scoring the rows", int(rows.tokens().sum())) as bar:
            return all_logits(head, rows, bar.report)


def _tokens(trained: Trained, own: InferOptions) -> list[int]:
    """Tokenise --file and --prompt, joined as a row's document and question are in training."""
    if is_reward_model(trained.blueprint.options):
        raise Refused("A reward model scores a prompt with its reply. Give such rows as --val_dataset.")
    with paths_checked():
        document = read_documents(own.file, trained.blueprint.options) if own.file else Document()
    if document.media:
        raise Refused("--file has images, and a classifier reads only text. Give it a document with text.")
    if not (text := "\n\n".join(filter(None, [document.text, own.prompt]))).strip():
        raise Refused("A classifier does not chat. Give it a --file, a --prompt or a --val_dataset.")
    try:
        ids = input_of(trained.encoder, text).ids.tolist()
        length = len(ids)
    except FarOver as far_over:
        ids, length = [], far_over.estimate
    except BadRow as error:
        raise Refused(f"The text {error}.") from None
    if trained.limit and (length > trained.limit or not ids):
        raise Refused(
            f"The text has about {length:,} tokens, over the limit of {trained.limit:,}. "
            f"{trained.encoder.way_to_fit(length)}."
        )
    return ids
