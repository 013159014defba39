"""The Ask panel, which draws the chat and takes its questions."""

import itertools

import gradio as gr
from markupsafe import Markup

from longspan.options.commands import InferOptions
from longspan.options.resolve import check_command_values
from longspan.ui.charts import Bar, bars
from longspan.ui.form import text_field
from longspan.ui.jobs.chat import Chat, Topic, Turn
from longspan.ui.jobs.uploads import Uploads
from longspan.ui.language import say
from longspan.ui.live import Updates, act, clear_on_input, follow, hidden
from longspan.ui.markup import explained_in, failure, notes, notice, paragraph, thumbnails
from longspan.ui.objective import spec_of
from longspan.ui.try_panels.path_field import path_field
from longspan.ui.try_panels.picker import Picker, saved_options
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import user_path

_INTERVAL = 0.5  # seconds
_MOST_FILES = 10_000  # in a folder of documents, only this many files are watched for changes
# Clears the question box, unless the user has already begun to type the next question.
_CLEAR = "(typed, taken) => [typed === taken ? '' : {__type__: 'update'}, '']"


class AskPanel:
    def __init__(self, uploads: Uploads, picker: Picker, chat: Chat) -> None:
        self._picker, self._chat = picker, chat
        self._places = picker.places | dict.fromkeys(("file", "max_new_tokens", "temperature"), ())
        with gr.Row():
            with gr.Column(scale=2):
                info = "Optional: PDF, Word, HTML, text or images. It is read once, for all questions."
                self._document = path_field(uploads, "document", "Document (--file)", info)
                self._sampling = {
                    "max_new_tokens": text_field("max_new_tokens", "Longest reply (--max_new_tokens)", "512"),
                    "temperature": text_field("try-temperature", "Randomness, 0 for none (--temperature)", "0"),
                }
            with gr.Column(scale=3):
                self._turns = gr.HTML(elem_id="chat")
                self._message = gr.HTML(elem_id="ask-message")
                self._question = gr.Textbox(
                    label="Question",
                    placeholder="Question",
                    container=False,
                    max_lines=8,
                    interactive=True,
                    elem_id="question",
                )
                with gr.Row():
                    ask_button = gr.Button("Ask", variant="primary")
                    self._cancel_button = gr.Button("Cancel", interactive=False)
                    self._clear_button = gr.Button("New chat", interactive=False)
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
        question, file = inputs[self._question], inputs[self._document].strip() or None
        if not question.strip() and any(turn.is_open for turn in self._chat.turns):  # a second click
            return {}
        loading = self._picker.read(inputs, "infer")
        classifies = spec_of(saved_options(loading["adapters"])[1]).has_head
        if not (question.strip() or (classifies and file)):
            raise Refused("The question is empty. Write one.")
        typed = {name: inputs[field].strip() or None for name, field in self._sampling.items()}
        sampling = check_command_values(typed, InferOptions)[0].model_dump(include=set(typed))
        with paths_checked():
            saved = user_path(loading["adapters"]).stat().st_mtime_ns
            topic = Topic(loading, file, saved, _version(file) if file else 0, classifies)
        self._chat.ask(topic, question, sampling)
        return {self._message: "", self._taken: question}

    def _cancel_reply(self, _: Updates) -> Updates:
        self._chat.cancel()
        return {self._message: ""}

    def _new_chat(self, _: Updates) -> Updates:
        self._chat.clear()
        return {self._message: ""}

    def _show(self, _: Updates) -> Updates:
        turns, report = list(self._chat.turns), Markup()
        answered: Topic | None = None  # the topic of the conversation that the model remembers
        for topic, group in itertools.groupby(turns, lambda turn: turn.topic):
            its_turns = list(group)
            about = [say("Checkpoint: {path}", path=topic.loading["adapters"])]
            about += [say("Document: {path}", path=topic.file)] if topic.file else []
            drawn = Markup().join(map(self._describe, its_turns))
            if answered and answered != topic and any(x.is_open or x.state == "done" for x in its_turns):
                drawn = _describe_change(answered, topic) + drawn
            answered = topic if any(turn.state == "done" for turn in its_turns) else answered
            report += Markup("<section><small>{}</small>{}</section>").format(Markup("\n").join(about), drawn)
        hint = say("The first question loads the model. It then stays on the device, with what it has read.")
        return {
            self._turns: report or paragraph(hint),
            self._cancel_button: gr.update(interactive=any(turn.is_open for turn in turns)),
            self._clear_button: gr.update(interactive=bool(turns)),
        }

    def _describe(self, turn: Turn) -> Markup:
        texts = Markup('<div class="question">{}</div><div class="reply">{}</div>').format(turn.question, turn.text)
        parts = thumbnails(turn.pages) + texts + self._describe_state(turn) + notes(turn.notes)
        return Markup("<article>{}</article>").format(parts)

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


def _version(file: str) -> int:
    """A number that changes whenever the document does, or a document in the folder."""
    if not (path := user_path(file)).exists():
        raise Refused(f"There is no such document. Check its path.\n{file}")
    files = [path, *itertools.islice(path.rglob("*"), _MOST_FILES)]
    return hash(frozenset((each, each.stat().st_size, each.stat().st_mtime_ns) for each in files if each.is_file()))


def _describe_change(old: Topic, new: Topic) -> Markup:
    if old == new._replace(edited=old.edited):
        return notice("warning", say("The document has changed on disk, so a new conversation begins here."))
    return notice("warning", say("The model or the document is another one, so a new conversation begins here."))


def _describe_reply(turn: Turn) -> Markup:
    reply = turn.reply
    if turn.topic.classifies:
        likeliest = sorted(reply.get("probabilities", {}).items(), key=lambda each: -each[1])[:5]
        return bars([Bar(name, share, f"{share:.1%}") for name, share in likeliest], 1) if likeliest else Markup()
    kept, written = reply["reused_tokens"], reply["response_tokens"]
    counts = {"read": reply["prompt_tokens"] - kept, "kept": kept, "written": written}
    said = say("Tokens read: {read:,}. Kept from before: {kept:,}. Written: {written:,}.", **counts)
    if reply["finish_reason"] == "length" and written == turn.sampling["max_new_tokens"]:
        said += " " + say("The reply was cut at --max_new_tokens.")
    elif reply["finish_reason"] == "length":
        said += " " + say("The reply was cut at the length limit.")
    return Markup("<small>{}</small>").format(said)
