"""Distillation (GKD): train the model to give a teacher's probabilities for each token of a reply.

A row may have a `teacher_prompt`, such as a whole document, which only the teacher sees.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longspan.batch.row import IGNORE, BadRow, Row
from longspan.dataset.cache import Extras
from longspan.dataset.encode import Asked, Encoder
from longspan.dataset.fit import Encoded
from longspan.dataset.load import Data
from longspan.dataset.questions import UNKNOWN, prompt_of
from longspan.dataset.reading.keys import TEACHER_PROMPT
from longspan.dataset.reading.layouts import Reading, Tokens
from longspan.dataset.reading.messages import Conversation
from longspan.dataset.reading.prose import as_document
from longspan.dataset.reading.values import is_blank
from longspan.dataset.rows import Rows
from longspan.dataset.sharing.calls import Call
from longspan.dataset.sharing.groups import prefix_groups
from longspan.dataset.visuals.media import TAG
from longspan.engine import prepare
from longspan.engine.hf.embed_and_head import run_head
from longspan.engine.tiled.distillation import Divergence, TargetStates
from longspan.engine.token_batch import TokenBatch
from longspan.objectives.base import Forward, Score, Scores, StepLoss
from longspan.objectives.online import Ids, Online, WithRoom, joined, prompt_in, stored
from longspan.utils.devices import upload
from longspan.utils.errors import Refused


@dataclass(frozen=True, kw_only=True)
class Taught(Row):
    """The student's row. Its reply is either the data's, or one that the student sampled."""

    teacher: Row  # the same reply after the teacher's prompt
    is_sampled: bool


class Distillation(Online):
    """A row's payload is 1 or 0 for whether the data has a reply, and then the teacher's prompt if it differs."""

    metrics = ()

    def describe(self) -> dict[str, str]:
        options = self.options
        return {
            "objective": f"gkd, beta {options.beta:g}; {options.lmbda:.0%} of the steps use the student's own replies",
            "teacher": options.teacher_model or "the model as it is at the start, with each row's teacher_prompt",
        }

    def read(self, record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
        reading = super().read({key: value for key, value in record.items() if key != TEACHER_PROMPT}, spelled)
        if is_blank(given := record.get(TEACHER_PROMPT)):
            return reading
        if TAG.search(str(given)):
            self.check_visuals()
        if not isinstance(reading.example, Conversation):
            raise BadRow(f"has `{TEACHER_PROMPT}` beside `input_ids`. Give the student's prompt as text too")
        columns = {TEACHER_PROMPT: as_document(given, f"`{TEACHER_PROMPT}`")}
        return reading._replace(columns=columns, layout=f"{TEACHER_PROMPT} + {reading.layout}")

    def encode(self, encoder: Encoder, reading: Reading) -> Iterator[Encoded]:
        example, teachers, document = reading.example, list[int](), None
        assert isinstance(example, Tokens | Conversation)
        if isinstance(example, Tokens):
            has_reply = set(example.labels) != {IGNORE}
        else:
            has_reply = example.messages[-1]["content"] != UNKNOWN
            if reading.columns:
                teachers = encoder.prompt(_for_teacher(example, text := reading.columns[TEACHER_PROMPT]))
                document = encoder.documents.ids(text)
        payload = np.array([has_reply, *teachers], np.int32)
        yield stored(encoder, example, has_reply, Extras(payload=payload, payload_document=document))

    def check_visuals(self) -> None:
        raise BadRow(
            "has images, and distillation reads only text, because a teacher has its own tokens for an image. "
            "Write the teacher's replies with `longspan infer`, and train on them with `longspan sft`"
        )

    def check_data(self, data: Data, functions: Mapping[str, Callable[..., Any]]) -> None:
        if not self.options.teacher_model and all(len(_payload(row)) == 1 for row in data.documents):
            raise Refused(
                "The teacher would be the model itself with the same prompt, so there is nothing to learn. Add "
                f"--teacher_model, or give the rows a `{TEACHER_PROMPT}` with what only the teacher may read."
            )

    def as_trained(self, rows: Rows) -> Rows:
        """Memory is planned for the longer of the two prompts, and rows are grouped by the teacher's."""
        teachers = _TeachersPrompts(rows)
        prompts = np.maximum(rows.lengths - rows.trained, teachers.lengths)
        return WithRoom(rows, prompts, self.options.max_completion_length, 1, prefix_groups(teachers, teachers.lengths))

    def rollout(self, rows: Sequence[Row], step: int | None) -> list[Row]:
        options = self.options
        is_own = step is not None and np.random.RandomState([options.seed, step % 2**32]).random() < options.lmbda
        asked = [at for at, row in enumerate(rows) if is_own or not _payload(row)[0]]
        replies = self.actor.sample([Asked(prompt_in(rows[at]).tolist()) for at in asked], step) if asked else []
        sampled, taught = dict(zip(asked, replies, strict=True)), list[Row]()
        for at, row in enumerate(rows):
            reply = sampled.get(at) or row.ids[-row.trained :].tolist()
            teacher = Row(*joined(_teachers_prompt(row), reply), row.place)
            taught.append(Taught(*joined(prompt_in(row), reply), row.place, teacher=teacher, is_sampled=at in sampled))
        return taught

    def completions(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        decode = self.actor.encoder.decode
        return [{"source": x.place, "completion": decode(x.labels.tolist())} for x in _taught(rows) if x.is_sampled]

    def calls(self, rows: Sequence[Row], plan: Callable[[Sequence[Row]], list[list[Call]]]) -> list[list[Call]]:
        """Rows go into one call if their teacher's prompts share a document, so that the teacher reads it once."""
        students = {id(row.teacher): row for row in _taught(rows)}
        hands = plan([row.teacher for row in students.values()])
        return [[call._replace(rows=[students[id(x)] for x in call.rows]) for call in hand] for hand in hands]

    def step_loss(self, rows: Sequence[Row], score: Score, reference: Scores) -> StepLoss:
        labelled = sum(row.trained for row in rows)
        return StepLoss(lambda forward: (self._loss(forward, labelled), torch.zeros(0, device="cpu")), labelled, {})

    def _loss(self, forward: Forward, labelled: int) -> Tensor:
        rows, frozen, tree = _taught(forward.call.documents), self.actor.frozen, forward.call.batches
        teachers, beat = [row.teacher for row in rows], self.actor.world.heartbeat.beat
        assert frozen
        with frozen.active() as teacher:
            batch = TokenBatch.from_rows(teachers, tree)
            states = prepare.run(teacher, batch, TargetStates(), lambda _: beat()).value
        # Equal tokens of the student share a target only if the teacher has seen the same before them too.
        is_alike = all(np.array_equal(row.ids, row.teacher.ids) for row in rows)
        own = TokenBatch.from_rows(rows, tree if is_alike else None)
        places, count = own.targets_of(rows), len(own.stream.all_targets())
        sources = upload(places.new_zeros(count).index_put_([places], batch.targets_of(teachers)), states.device)
        each = [(1.0, 0.0 if row.is_sampled else self.options.sft_alpha) for row in rows for _ in range(row.trained)]
        weights = torch.zeros(count, 2, device="cpu").index_add_(0, places, torch.tensor(each, device="cpu")) / labelled

        def logits_at(targets: Tensor) -> Tensor:
            with frozen.active(outer_only=True) as teacher:
                return run_head(prepare.causal_lm(teacher), states[sources[targets]])

        head = Divergence(logits_at, weights.T, self.options.beta or 0.0, forward.balance_weight)
        return prepare.run(forward.model, own, head, forward.on_progress).value


def _for_teacher(example: Conversation, text: str) -> Conversation:
    """Put `text` in place of the last user message. Unless it has that message's question, the question follows it."""
    prompt = prompt_of(example, len(example.messages) - 1)
    at = max((at for at, message in enumerate(prompt.messages) if message["role"] == "user"), default=None)
    if at is None:
        raise BadRow(f"has a `{TEACHER_PROMPT}` and no question for the student. Add the question")
    asked = prompt.messages[at]["content"].strip()
    has_question = text.lstrip().startswith(asked) or asked in text[-len(asked) - 500 :]
    message = prompt.messages[at] | {"content": text if has_question else f"{text}\n\n{asked}"}
    return prompt._replace(messages=[*prompt.messages[:at], message, *prompt.messages[at + 1 :]], document=text)


def _payload(row: Row) -> Ids:
    assert row.payload is not None
    return row.payload


def _teachers_prompt(row: Row) -> Ids:
    return _payload(row)[1:] if len(_payload(row)) > 1 else prompt_in(row)


def _taught(rows: Sequence[Row]) -> list[Taught]:
    return [row for row in rows if isinstance(row, Taught)]


class _TeachersPrompts(Rows):
    def __init__(self, rows: Rows) -> None:
        self._rows, self.lengths = rows, np.array([len(_teachers_prompt(row)) for row in rows], np.int64)

    def _read(self, at: int) -> Row:
        return Row(ids := _teachers_prompt(self._rows[at]), ids, "")
