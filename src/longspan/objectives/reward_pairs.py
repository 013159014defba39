"""The objective of `rlhf --rlhf_type rm`: a reward model learns to score the chosen reply above the rejected one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from longspan.batch.row import BadRow, Row, as_payload
from longspan.dataset.encode import Encoder
from longspan.dataset.fit import Encoded
from longspan.dataset.oversize import FarOver
from longspan.dataset.reading import keys
from longspan.dataset.reading.layouts import Reading
from longspan.dataset.reading.messages import Conversation
from longspan.dataset.reading.values import is_empty, preview
from longspan.objectives.base import Score, Scores, StepLoss
from longspan.objectives.classification import NO_IMAGES, of_logits
from longspan.objectives.labels import finite_number
from longspan.objectives.pairs import Paired
from longspan.objectives.preference import on_device
from longspan.objectives.records import read_side

_SUMMED = ("rewards/chosen", "rewards/rejected", "rewards/accuracies")


class RewardPairs(Paired):
    metrics = (*_SUMMED, "rewards/margins")

    def read(self, record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
        reading = super().read({key: value for key, value in record.items() if key != "margin"}, spelled)
        if is_empty(given := record.get("margin")):
            return reading
        if (margin := finite_number(given)) is None:
            raise BadRow(f"has a `margin` ({preview(given)}) that is not a number. Mend the row")
        return reading._replace(values=[margin], layout=f"{reading.layout} + margin")

    def encode(self, encoder: Encoder, reading: Reading) -> Iterator[Encoded]:
        for encoded in super().encode(encoder, reading):
            yield encoded._replace(
                extras=[extras._replace(payload=as_payload(reading.values)) for extras in encoded.extras]
            )

    def check_visuals(self) -> None:
        raise BadRow(NO_IMAGES)

    def columns_of(self, row: Row) -> dict[str, Any]:
        return {} if row.payload is None else {"margin": float(row.values[0])}

    def describe(self) -> dict[str, str]:
        centring = self.options.center_rewards_coefficient
        return {"objective": "reward model" + (f", rewards centred with weight {centring:g}" if centring else "")}

    def step_loss(self, rows: Sequence[Row], score: Score, reference: Scores) -> StepLoss:
        def loss(documents: Sequence[Row], logits: Tensor) -> tuple[Tensor, Tensor]:
            rewards = logits.view(-1, 2)
            sums = torch.stack([*rewards.sum(0), (rewards[:, 0] > rewards[:, 1]).sum()])
            return self.losses(documents[::2], rewards).sum() / len(rows), sums

        return of_logits(loss, len(rows), _SUMMED)

    def losses(self, pairs: Sequence[Row], rewards: Tensor) -> Tensor:
        """Return each pair's Bradley-Terry loss. `rewards` is [pairs, 2], with the chosen reply first."""
        margins = on_device([self.columns_of(row).get("margin", 0.0) for row in pairs], rewards)
        centring = (self.options.center_rewards_coefficient or 0.0) * rewards.sum(1).square()
        return centring - logsigmoid(rewards[:, 0] - rewards[:, 1] - margins)


class Replies(RewardPairs):
    """Reads rows to score with a reward model: pairs, or conversations with one reply."""

    def identity(self) -> list[Any]:
        return [type(self).__name__]

    def read(self, record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
        if any(not is_empty(record.get(key)) for key in keys.PAIRED):
            return super().read(record, spelled)
        return read_side(record, spelled)[0]

    def encode(self, encoder: Encoder, reading: Reading) -> Iterator[Encoded]:
        if reading.replies:
            yield from super().encode(encoder, reading)
            return
        example = reading.example
        assert not isinstance(example, str)
        if isinstance(example, Conversation):
            example = example._replace(replies=example.replies[-1:])
        try:
            yield encoder.within_limit(encoder.one_row(example)._replace(is_plain=False))
        except FarOver as far_over:
            yield Encoded([], far_over.estimate, is_estimate=True)
