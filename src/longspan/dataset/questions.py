"""Reads a data set as prompts for `infer` and `eval`. It accepts every training layout, and rows without a reply."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from rich.console import Console

from longspan.batch.row import IGNORE, BadRow
from longspan.batch.visual import Visual
from longspan.dataset.encode import Asked, Encoder
from longspan.dataset.reading.layouts import (
    Example,
    Tokens,
    prompt_hash,
    read_example,
    with_reply,
)
from longspan.dataset.reading.messages import Conversation, Message
from longspan.dataset.reading.records import Reader, Records
from longspan.dataset.sources.find import find_files, parse_name
from longspan.dataset.templates.thinking import THINK, parted
from longspan.dataset.visuals.media import TAG, readable
from longspan.launch.machines import is_first_process
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import collected, notify
from longspan.utils.terminal import progress_bar
from longspan.utils.text import counted

UNKNOWN = "\ue000unknown\ue001"  # stands in for the reply of a row that has none
_OPENING, _ENDING = 200, 500  # a question that is not marked off from its document is sought in so many characters


class Question(NamedTuple):
    ids: list[int]
    answers: list[str]  # the answers that count as right; empty if the row gives none
    messages: list[Message]  # the messages before the reply; empty for plain text or tokens
    place: str
    answer_tokens: int = 0  # the length of the row's own reply, with any reasoning
    choices: tuple[str, ...] = ()  # the options of a multiple-choice question, in order
    columns: Mapping[str, Any] = MappingProxyType({})  # the record's own keys and values
    text: str = ""  # the question without its document, or else the two ends of the message that holds both
    calls: Sequence[dict[str, Any]] = ()  # the tool calls in the row's own reply, each with `name` and `arguments`
    record: Hashable = None  # equal for the questions that come from one record
    visuals: tuple[Visual, ...] = ()

    @property
    def asked(self) -> Asked:
        return Asked(self.ids, self.visuals)


def asked_sources(options: DatasetOptions) -> tuple[list[str], str]:
    """Return the sources to measure or answer, and the split to take from a source that has several."""
    return (options.val_dataset, "validation") if options.val_dataset else (options.dataset, "train")


class Questions:
    """The prompts of a data set.

    The constructor checks every row, so that a bad row cannot stop a run after hours. Iterating reads the rows again,
    one at a time.
    """

    def __init__(
        self,
        options: DatasetOptions,
        encoder: Encoder,
        limit: int | None,
        every_reply: bool = False,
        only: set[int] | None = None,
        read: Reader | None = None,
    ) -> None:
        """With `every_reply`, each trained reply of a conversation gives a question, and not only the last.

        If `only` is given, only the rows whose `prompt_hash` is in it are asked. `read` replaces the layouts of `sft`.
        """
        self._options, self._encoder, self._limit, self._every_reply = options, encoder, limit, every_reply
        self._only, self._read = only, read or partial(read_example, wants_text=True)
        self.prompts: list[int] = []  # the hash of each row that is asked
        names, split = asked_sources(options)
        self._skipped: list[str] = []
        self._unused: set[str] = set()
        self._columns: set[str] = set()
        with collected() as notices:  # the notices are shown only if the data is accepted
            with progress_bar(Console(stderr=True, quiet=not is_first_process()), "reading the questions") as bar:
                self._sources = [
                    Records(x, find_files(x, split, options), options, bar.report) for x in map(parse_name, names)
                ]
                lengths = [question.answer_tokens for question in self]
            for source in self._sources:
                source.report = lambda _: None
        self._count, self.longest_answer = len(lengths), max(lengths, default=0)
        if not self._count:
            raise Refused(f"{', '.join(names)} has no usable rows. {(self._skipped or ['Check the file.'])[0]}")
        self._sources[0].columns.check_found(self._columns)
        notify(*notices)
        if self._skipped:
            notify(f"Skipped {counted(len(self._skipped), 'row')}. The first: {self._skipped[0]}")
        if self._unused:
            notify(f"Keys that are not used in the prompts: {', '.join(sorted(self._unused))}.")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Question]:
        self._skipped.clear()
        self.prompts.clear()
        for index, source in enumerate(self._sources):
            found = source.examples(partial(with_reply, reply=UNKNOWN), self._read)
            # The notices about each record concern training, so they are dropped.
            for (file, number, record, part), _, reading, named, _ in found:
                place = source.place(file, number, part)
                self._columns.update(named.spelled)
                if reading is None:
                    self._skipped.append(f"{place} is empty or masked.")
                    continue
                try:
                    if isinstance(reading, BadRow):
                        raise reading
                    if (prompt := prompt_hash(reading.example)) not in (self._only or [prompt]):
                        continue
                    columns = {named.spelled.get(key, key): value for key, value in named.given.items()}
                    for question in self._questions(reading.example, place):
                        yield question._replace(columns=columns, record=(index, record))
                except BadRow as error:
                    if self._options.strict:
                        raise Refused(f"{place} {error}. To skip such rows, add --strict false.") from None
                    self._skipped.append(f"{place} {error}.")
                else:
                    self._unused |= reading.unused
                    self.prompts.append(prompt)

    def _questions(self, example: Example, place: str) -> Iterator[Question]:
        """Yield the questions in one example.

        In a row of token ids, the last run of labelled tokens is the answer, and all before it is the prompt.
        """
        if isinstance(example, Conversation):
            last = len(example.messages) - 1
            asked = [index for index in example.replies if index]
            for index in asked if self._every_reply and asked else [last]:
                question = question_at(self._encoder, example, index, self._every_reply and index in asked)
                ids, visuals = self._encoder.asked(prompt_of(example, index))
                check_length(len(ids), self._limit, self._encoder)
                own_place = f"{place} message {index + 1}" if self._every_reply and len(asked) > 1 else place
                yield question._replace(ids=ids, place=own_place, visuals=visuals)
        elif isinstance(example, Tokens):
            labels = example.labels
            starts = (at for at in range(len(labels) - 1, 0, -1) if labels[at] != IGNORE == labels[at - 1])
            cut = next((at for at in starts if at > 1), len(labels))
            ids = self._encoder.prompt(example.ids[:cut])
            question = self._question(ids, self._encoder.decode(labels[cut:]), place)
            yield question._replace(answer_tokens=len(labels) - cut)
        else:
            yield self._question(self._encoder.prompt(example), "", place)

    def _question(self, ids: list[int], answer: str, place: str) -> Question:
        check_length(len(ids), self._limit, self._encoder)
        return Question(ids, [answer] if answer else [], [], place)


def prompt_of(example: Conversation, index: int) -> Conversation:
    """Return all that comes before the reply at `index`."""
    return Conversation(
        example.messages[:index],
        [],
        example.tools,
        variables=example.variables,
        document=example.document,
        media=example.media,
    )


def question_at(encoder: Encoder, example: Conversation, index: int, is_scored: bool) -> Question:
    """Return what the reply at `index` is asked and expected to be. The question has no `ids` and no `place` yet."""
    if not index:
        raise BadRow("has nothing before its reply. Add a prompt")
    reply, is_last = example.messages[index], index == len(example.messages) - 1
    earlier, answer, written = example.messages[:index], parted(reply)[1]["content"], []
    if is_scored and answer != UNKNOWN:
        written = encoder.written(example, index)
        if "tool_calls" in reply:  # templates write tool calls differently
            answer = encoder.decode(written).rpartition(THINK.closing)[2]
    return Question(
        ids=[],
        answers=[] if answer in ("", UNKNOWN) else [answer, *(example.answers[1:] if is_last else [])],
        messages=[x | {"content": readable(x["content"])} for x in earlier] if example.media else earlier,
        place="",
        answer_tokens=len(written),
        choices=example.choices if is_last else (),
        text=_question_text(earlier, *(example.question if is_last else ())),
        calls=[call["function"] for call in reply.get("tool_calls", ())],
    )


def _question_text(messages: list[Message], head: int = 0, tail: int = 0) -> str:
    """`head` and `tail` count the characters of the question at the start and the end of the last user message."""
    text = TAG.sub("", next((x["content"] for x in reversed(messages) if x["role"] == "user"), "")).strip()
    ending = text[max(0, len(text) - tail) :]
    if head or ending.startswith("\n\n"):
        return (text[:head] + ending).strip()
    tail += _ENDING  # so far it was at most the options
    return text if len(text) <= _OPENING + tail else f"{text[:_OPENING]}\n[…]\n{text[-tail:]}"


def check_length(tokens: int, limit: int | None, encoder: Encoder) -> None:
    if limit and tokens >= limit:
        raise BadRow(
            f"has {tokens:,} tokens, which leaves no room for a reply within the limit of {limit:,}. "
            f"{encoder.way_to_fit(tokens)}"
        )
