"""One rank's work in `longspan infer`. Replies go to stdout, and everything else to stderr."""

import json
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longspan.commands import classify
from longspan.commands.load import LoadedModel, sampling_of
from longspan.dataset.encode import Asked
from longspan.dataset.formats.read import Document, read_documents
from longspan.dataset.questions import Questions
from longspan.evaluation.prompt import Prompt, make_prompt
from longspan.evaluation.reply import Reply, batches, is_random
from longspan.evaluation.trained import find_trained
from longspan.launch.world import World
from longspan.options.commands import InferOptions
from longspan.options.resolve import check_command_values
from longspan.utils.errors import Failed, Refused, paths_checked
from longspan.utils.files import user_path
from longspan.utils.notices import notify
from longspan.utils.terminal import Terminal, progress_bar
from longspan.utils.text import counted, printable


def run_job(given: dict[str, Any], world: World) -> dict[str, Any]:
    terminal = Terminal(quiet=not world.leads, stderr=True)
    with terminal.showing_notices():
        own, asked = check_command_values(given, InferOptions)
        sources = asked.val_dataset or (asked.dataset if own.prompt is None and not own.file else [])
        if sources and (own.prompt is not None or own.file):
            raise Refused("--val_dataset has its own questions. Leave it out, or leave out --prompt and --file.")
        if own.num_return_sequences > 1 and not sources and own.prompt is None:
            raise Refused("A chat has one reply to each message. Add --prompt, or leave out --num_return_sequences.")
        if own.result_path and not sources:
            raise Refused("--result_path is for the replies to a data set. Add --val_dataset, or drop --result_path.")
        trained = find_trained("infer", own.adapters, asked)
        options = trained.blueprint.options
        with paths_checked():
            path = _new_file(own.result_path) if sources and world.leads else None
        if trained.blueprint.source.is_classifier:
            return classify.infer(trained, own, path, world, terminal)
        with paths_checked():
            questions = Questions(options, trained.encoder, trained.limit) if sources else None
            document = read_documents(own.file, options) if own.file else Document()
        if not questions:
            if trained.encoder.continues_text and own.prompt is not None and not document.media:
                notify("The model has no chat template or was last trained on plain text, so it continues the text.")
            question = "?" if own.prompt is None else own.prompt  # "?" checks a chat's --file before loading
            prompt = make_prompt(trained, question, document, may_continue=own.prompt is not None)
        with LoadedModel(trained, world, sampling_of(own)) as model:
            talk = _Talk(model, terminal, world)
            count = own.num_return_sequences
            if count > 1 and not is_random(model.loaded, model.sampling):
                raise Refused(
                    "Without sampling, all --num_return_sequences replies would be the same. Add --temperature 0.8."
                )
            if questions:
                return talk.answer_all(questions, path, count)
            if count > 1:
                return talk.answer_several(prompt, count)
            return talk.answer(prompt)._asdict() if own.prompt is not None else talk.chat(document)


@dataclass
class _Talk:
    model: LoadedModel
    terminal: Terminal
    world: World

    def answer(self, prompt: Prompt) -> Reply:
        ids = prompt.ids
        with progress_bar(self.terminal.console, f"reading {len(ids):,} tokens", len(ids)) as bar:
            bar.report(0)

            def write(text: str) -> None:
                bar.report(len(ids))
                if self.world.leads:
                    print(printable(text), end="", flush=True)

            found = self.model.answer(prompt, on_text=write, on_progress=lambda done, _: bar.report(done))
            write("\n")
        cached = f" ({found.reused_tokens:,} from the cache)" if found.reused_tokens else ""
        rate = f" at {found.tokens_per_second:.1f} tokens/s" if found.tokens_per_second else ""
        self.terminal.say(
            f"{counted(len(ids), 'token')} read{cached}; first token after {found.first_token_seconds:.2f} s; "
            f"{found.response_tokens:,} written{rate}",
            "dim",
        )
        if found.finish_reason == "length":
            is_full = found.response_tokens < self.model.sampling.max_new_tokens
            self.terminal.note(f"The reply was cut at {'the length limit' if is_full else '--max_new_tokens'}.")
        return found

    def answer_several(self, prompt: Prompt, count: int) -> dict[str, Any]:
        """Return the first reply, with the texts of all as `responses`."""
        self.terminal.say(f"Reading {counted(len(prompt.ids), 'token')}, and sampling {count:,} replies")
        found = self.model.answer_together([Asked(prompt.ids, prompt.visuals)] * count)
        for number, each in enumerate(found, 1):
            self.terminal.say(f"Reply {number}{', cut short' * (each.finish_reason == 'length')}:", "bold")
            if self.world.leads:
                print(printable(each.response), flush=True)
        return found[0]._asdict() | {"responses": [each.response for each in found]}

    def chat(self, document: Document) -> dict[str, Any]:
        history: list[tuple[str, str]] = []
        last: dict[str, Any] = {}
        same_file = ", with the same file" if document.text else ""
        self.terminal.say(f"Type a message. /clear starts over{same_file}; /exit ends.")
        while (line := self._next_line()) not in (None, "/exit"):
            if line == "/clear":
                history = []
            elif line:
                try:
                    found = self.answer(make_prompt(self.model.trained, line, document, history))
                except Refused as error:  # the chat goes on
                    self.terminal.note(str(error))
                else:
                    history, last = [*history, (line, found.response)], found._asdict()
        return last

    def answer_all(self, questions: Questions, path: Path | None, count: int) -> dict[str, Any]:
        """Reply `count` times to every question, and append the replies to `path`. Only the main process has one."""
        cut = done = 0
        self.terminal.say(f"Writing the replies to {counted(len(questions), 'row')} into {path}")
        with progress_bar(self.terminal.console, "replying", len(questions)) as bar:
            bar.report(0)
            for batch in batches(self.model.loaded, questions):
                asked = [question for question in batch for _ in range(count)]
                for question, found in zip(asked, self.model.answer_together([x.asked for x in asked]), strict=True):
                    line = found._asdict() | {"labels": next(iter(question.answers), None), "source": question.place}
                    line |= {"messages": question.messages} if question.messages else {}
                    cut, done = cut + (found.finish_reason == "length"), done + 1
                    if path:
                        _append(path, json.dumps(line, ensure_ascii=False) + "\n", done)
                bar.report(done / count)
        if cut:
            notify(f"{cut:,} of the replies were cut short: their finish_reason is length.")
        self.terminal.say(f"Done. Replies: {path}", "bold")
        return self.world.everyone.gather({"result_path": str(path), "rows": len(questions)})[0]

    def _next_line(self) -> str | None:
        line = None
        if self.world.leads:
            self.terminal.console.print("\n>>> ", end="", style="bold")
            with suppress(EOFError):
                line = input().strip() if sys.stdin else None
        return self.world.everyone.gather(line)[0]


def _new_file(name: str | None) -> Path:
    path = user_path(name or f"result/{time.strftime('%Y%m%d-%H%M%S')}.jsonl").absolute()
    if path.is_dir() or (path.is_file() and path.stat().st_size):
        raise Refused(f"{path} already exists, and would be overwritten. Give another --result_path.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _append(path: Path, line: str, number: int) -> None:
    try:
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(line)
    except OSError as error:
        raise Failed(f"Cannot write reply {number} to {path}: {error.strerror}. Earlier replies are saved.") from error
