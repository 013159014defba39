"""The Ask panel, which draws the chat and takes its questions."""

import itertools
from pathlib import Path

import gradio as gr
from markupsafe import Markup

from longspan.options.commands import InferOptions
from longspan.options.resolve import check_command_values
from longspan.ui.jobs.chat import Chat, Topic, Turn
from longspan.ui.language import say
from longspan.ui.live import Updates, act, clear_on_input, follow, hidden
from longspan.ui.markup import explained_in, failure, notes, notice, paragraph
from longspan.ui.try_panels.document import document_field
from longspan.ui.try_panels.picker import Picker
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import user_path

_INTERVAL = 0.5  # seconds
# Clears the question box, unless the user has already begun to type the next question.
_CLEAR = "(typed, taken) => [typed === taken ? '' : {__type__: 'update'}, '']"


class AskPanel:
    def __init__(self, home: Path, picker: Picker, chat: Chat) -> None:
        self._picker, self._chat = picker, chat
        self._places = picker.places | dict.fromkeys(("file", "max_new_tokens", "temperature"), ())
        with gr.Row():
            with gr.Column(scale=2):
                label, info = (
                    "Document (--file)",
                    "Optional: PDF, Word, HTML or text. It is read once, for all questions.",
                )
                self._document = document_field(home, "document", label, info)
                self._sampling = {
                    "max_new_tokens": _number("max_new_tokens", "512", "Most tokens in a reply (--max_new_tokens)"),
                    "temperature": _number("temperature", "0", "Randomness, 0 for none (--temperature)"),
                }
            with gr.Column(scale=3):
                self._turns = gr.HTML(elem_id="chat")
                self._question = gr.Textbox(label="Question", max_lines=8, interactive=True, elem_id="question")
                with gr.Row():
                    ask_button = gr.Button("Ask", variant="primary")
                    self._cancel_button = gr.Button("Cancel", interactive=False)
                    self._clear_button = gr.Button("New chat", interactive=False)
                self._message = gr.HTML(elem_id="ask-message")
        self._taken = hidden()  # the question that the server has accepted

        fields = [*picker.fields, self._document, *self._sampling.values(), self._question]
        for trigger in (ask_button.click, self._question.submit):
            asked = act(
                trigger, explained_in(self._message, self._places)(self._ask), fields, [self._message, self._taken]
            )
            asked.then(None, [self._question, self._taken], [self._question, self._taken], js=_CLEAR)
        act(self._cancel_button.click, self._cancel_reply, [], [self._message])
        act(self._clear_button.click, self._new_chat, [], [self._message])
        clear_on_input(self._message, fields)
        follow("chat", self._show, [], [self._turns, self._cancel_button, self._clear_button], _INTERVAL)

    def _ask(self, inputs: Updates) -> Updates:
        if not (question := inputs[self._question]).strip():
            if any(turn.is_open for turn in self._chat.turns):  # a second click
                return {}
            raise Refused("The question is empty. Write one.")
        loading = self._picker.read(inputs, "infer")
        typed = {name: inputs[field].strip() or None for name, field in self._sampling.items()}
        sampling = check_command_values(typed, InferOptions)[0].model_dump(include=set(typed))
        with paths_checked():
            saved = user_path(loading["adapters"]).stat().st_mtime_ns
        self._chat.ask(Topic(loading, inputs[self._document].strip() or None, saved), question, sampling)
        return {self._message: "", self._taken: question}

    def _cancel_reply(self, _: Updates) -> Updates:
        self._chat.cancel()
        return {self._message: ""}

    def _new_chat(self, _: Updates) -> Updates:
        self._chat.clear()
        return {self._message: ""}

    def _show(self, _: Updates) -> Updates:
        turns, report = list(self._chat.turns), Markup()
        for topic, its_turns in itertools.groupby(turns, lambda turn: turn.topic):
            about = [say("Checkpoint: {path}", path=topic.loading["adapters"])]
            about += [say("Document: {path}", path=topic.file)] if topic.file else []
            drawn = Markup().join(map(self._describe, its_turns))
            report += Markup("<section><small>{}</small>{}</section>").format(Markup("\n").join(about), drawn)
        hint = say("The first question loads the model. It then stays on the device, with what it has read.")
        return {
            self._turns: report or paragraph(hint),
            self._cancel_button: gr.update(interactive=any(turn.is_open for turn in turns)),
            self._clear_button: gr.update(interactive=bool(turns)),
        }

    def _describe(self, turn: Turn) -> Markup:
        texts = Markup('<div class="question">{}</div><div class="reply">{}</div>').format(turn.question, turn.text)
        return Markup("<article>{}{}{}</article>").format(texts, self._describe_state(turn), notes(turn.notes))

    def _describe_state(self, turn: Turn) -> Markup:
        match turn.state:
            case "done":
                return _describe_reply(turn)
            case "failed":
                return failure(say("No reply."), turn.error, self._places)
            case "cancelled":
                return notice("warning", say("Cancelled."))
            case _ if turn.is_cancelled:
                return notice("busy", say("Cancelling…"))
            case "waiting":
                return notice("busy", say("Waiting for the previous reply…"))
            case "loading":
                return notice("busy", say("Loading the model…"))
        done, total = turn.read
        if not total:
            return notice("busy", say("Working…"))
        if done < total:
            return notice("busy", say("Reading: {done:,} of {total:,} tokens…", done=done, total=total))
        return notice("busy", say("Writing…"))


def _number(name: str, value: str, label: str) -> gr.Textbox:
    return gr.Textbox(value, label=label, max_lines=1, interactive=True, elem_id=name)


def _describe_reply(turn: Turn) -> Markup:
    reply = turn.reply
    kept, written = reply["reused_tokens"], reply["response_tokens"]
    counts = {"read": reply["prompt_tokens"] - kept, "kept": kept, "written": written}
    said = say("Tokens read: {read:,}. Kept from before: {kept:,}. Written: {written:,}.", **counts)
    if reply["finish_reason"] == "length" and written == turn.sampling["max_new_tokens"]:
        said += " " + say("The reply was cut at --max_new_tokens.")
    elif reply["finish_reason"] == "length":
        said += " " + say("The reply was cut at the length limit.")
    return Markup("<small>{}</small>").format(said)
