"""The objective of `sft --task_type seq_cls`: a class, several classes or numbers for a whole text or conversation.

A row's only labelled token is its last, at which the head is read. The label itself is in `Row.values`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from longspan.batch.row import IGNORE, BadRow, Row, as_payload
from longspan.dataset.cache import Extras
from longspan.dataset.encode import Encoder
from longspan.dataset.fit import Encoded, Whole
from longspan.dataset.oversize import FarOver
from longspan.dataset.reading import keys
from longspan.dataset.reading.layouts import Example, Reading, Tokens, read_example, with_reply
from longspan.dataset.reading.messages import Conversation, pair
from longspan.dataset.reading.values import is_empty
from longspan.engine.tiled.heads import part_of
from longspan.objectives.base import Forward, Objective, Score, Scores, StepLoss
from longspan.objectives.labels import LABEL_KEYS, label_values, read_label
from longspan.options.heads import MULTIPLE, REGRESSION, SINGLE
from longspan.options.prompting import PLAIN
from longspan.utils.devices import upload
from longspan.utils.text import counted, some

NO_REPLY = "(no reply)"  # completes a question, so that it is read like any conversation. Its tokens are cut off again
NO_IMAGES = (
    "has images, and classifiers and reward models read only text. Train the model to write the class as its answer, "
    "or to prefer the better reply with --rlhf_type dpo"
)
_OF_TEXT = (*keys.DOCUMENTS, *keys.QUESTIONS, *keys.ANSWERS, *keys.TURNS, "input")


class Classification(Objective):
    metrics: ClassVar[tuple[str, ...]] = ("accuracy",)

    def identity(self) -> list[Any]:
        return [type(self).__name__, self.options.problem_type, self.options.num_labels, self.options.class_names]

    def read(self, record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
        values = self._values(record, spelled)
        rest = {key: value for key, value in record.items() if key not in LABEL_KEYS}
        texts = [key for key in _OF_TEXT if not is_empty(rest.get(key))]
        if len(texts) == 1 and texts[0] in keys.DOCUMENTS:  # a document without a question is the whole input
            rest["text"], spelled = rest.pop(texts[0]), {**spelled, "text": spelled.get(texts[0], texts[0])}
        reading = read_example(with_reply(rest, NO_REPLY), spelled, wants_text=True)
        if reading.weight != 1 or getattr(reading.example, "weights", None):
            raise BadRow("has a weight, which a classifier does not obey. Remove it, or drop it with --columns")
        layout = [key for key in reading.layout.split(" + ") if key in rest] + ["label"] * (values is not None)
        return reading._replace(values=values or (), layout=" + ".join(layout))

    def check_visuals(self) -> None:
        raise BadRow(NO_IMAGES)

    def _values(self, record: dict[str, Any], spelled: Mapping[str, str]) -> list[float] | None:
        return label_values(read_label(record, spelled), self.options)

    def encode(self, encoder: Encoder, reading: Reading) -> Iterator[Encoded]:
        try:
            encoded = encoder.within_limit(input_of(encoder, reading.example))
        except FarOver as far_over:
            yield Encoded([], far_over.estimate, is_estimate=True)
            return
        if len(ids := encoded.rows[0][0]) < 2:
            raise BadRow("has only one token. Add text, or remove the row")
        yield encoded._replace(
            rows=[(ids, scored_row(ids).labels)], extras=[Extras(payload=as_payload(reading.values))]
        )

    def columns_of(self, row: Row) -> dict[str, Any]:
        names, values = self.options.class_names, row.values.tolist()
        label = [names[int(at)] for at in values] if names else values
        return {"label": label if self.options.problem_type == MULTIPLE or len(label) != 1 else label[0]}

    def describe(self) -> dict[str, str]:
        options, names = self.options, self.options.class_names
        what = (
            f"{counted(len(names), 'label')}: {some(names, 10)}"
            if names
            else counted(options.num_labels or 1, "number")
        )
        return {"objective": f"{options.problem_type}, {what}"}

    def step_loss(self, rows: Sequence[Row], score: Score, reference: Scores) -> StepLoss:
        def loss(documents: Sequence[Row], logits: Tensor) -> tuple[Tensor, Tensor]:
            losses, hits = self.losses_and_hits(logits, self.wanted(documents, logits))
            return losses.sum() / len(rows), hits.sum().expand(len(self.metrics))

        return of_logits(loss, len(rows), self.metrics)

    def wanted(self, rows: Sequence[Row], like: Tensor) -> Tensor:
        """The rows' labels in the shape of their logits: 1 for each class that applies, or the numbers to predict."""
        found = np.zeros(like.shape, np.float32)
        for own, row in zip(found, rows, strict=True):
            if self.options.problem_type == REGRESSION:
                own[:] = row.values
            else:
                own[row.values.astype(int)] = 1
        return upload(torch.from_numpy(found), like.device)

    def predicted(self, logits: Tensor) -> Tensor:
        """The model's answers, in the form of `wanted`."""
        if self.options.problem_type == SINGLE:
            return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
        return logits if self.options.problem_type == REGRESSION else (logits > 0).to(logits.dtype)

    def losses_and_hits(self, logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's loss, as transformers defines it, and whether its whole answer is right."""
        if self.options.problem_type == SINGLE:
            losses = cross_entropy(logits, wanted.argmax(1), reduction="none")
        elif self.options.problem_type == MULTIPLE:
            losses = binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1)
        else:
            losses = (logits - wanted).square().mean(1)
        return losses, (self.predicted(logits.detach()) == wanted).all(1)

    def sample_rows(self, ids: NDArray[np.int32]) -> list[Row]:
        count = self.options.num_labels if self.options.problem_type == REGRESSION else 1
        return [replace(scored_row(ids), payload=as_payload([0.0] * (count or 1)))]


class Regression(Classification):
    metrics = ()


class Unlabelled(Classification):
    """Reads rows to classify. Any label that they have is ignored."""

    def _values(self, record: dict[str, Any], spelled: Mapping[str, str]) -> None:
        return None


def input_of(encoder: Encoder, example: Example) -> Whole:
    """Tokenise what a classifier reads: bare text, or with a chat template a conversation up to the next reply."""
    if isinstance(example, Tokens):
        return encoder.one_row(example)._replace(is_plain=False)
    if isinstance(example, str):
        example = Conversation(pair(example, NO_REPLY), [1])
    is_open = example.messages[-1]["content"] == NO_REPLY
    if encoder.prompting.template in (None, PLAIN):
        system = encoder.prompting.system if example.messages[0]["role"] != "system" else None
        said = [message["content"] for message in example.messages[: -1 if is_open else None]]
        return encoder.bare_text("\n\n".join(filter(None, [system, *said])))
    whole = encoder.one_row(example._replace(replies=[len(example.messages) - 1]))
    if not is_open:
        return whole
    end = int((whole.labels != IGNORE).argmax())
    return whole._replace(ids=whole.ids[:end], labels=whole.labels[:end])


def scored_row(ids: Sequence[int] | NDArray[np.int32]) -> Row:
    tokens = np.asarray(ids, np.int32)
    return Row(tokens, np.append(np.full(len(tokens) - 1, IGNORE, np.int32), tokens[-1:]), "")


def of_logits(
    loss: Callable[[Sequence[Row], Tensor], tuple[Tensor, Tensor]], rows: int, metrics: Sequence[str]
) -> StepLoss:
    """Build the `StepLoss` for a step of `rows` rows. `loss` gets one call's sequences and the head's logits."""

    def of(forward: Forward) -> tuple[Tensor, Tensor]:
        call = forward.call
        logits = forward.runner.classify(forward.model, call.documents, call.batches, forward.on_progress)
        if not any(row.trained for row in call.rows):  # a dummy call, so that sharded ranks make equally many
            return (zero := logits.sum() * 0), zero.detach().expand(len(metrics))
        value, sums = loss(call.documents, logits)
        return part_of(value, forward.ranks), sums.detach() / forward.ranks

    return StepLoss(of, rows, dict.fromkeys(metrics, rows))
