"""Scores GRPO's sampled replies with `--reward_model`."""

from collections.abc import Sequence
from dataclasses import dataclass

from longspan.batch.row import BadRow, Row
from longspan.dataset.encode import Encoder
from longspan.dataset.oversize import FarOver
from longspan.dataset.questions import Question
from longspan.dataset.reading.messages import Conversation
from longspan.objectives.classification import scored_row
from longspan.objectives.frozen_head import FrozenHead
from longspan.utils.errors import Failed
from longspan.utils.notices import collected


@dataclass(frozen=True)
class RewardModel:
    head: FrozenHead
    encoder: Encoder  # the reward model's own template and tokenizer

    def score(self, question: Question, replies: Sequence[str]) -> list[float]:
        """Return each reply's reward. The prompt is computed once for all of them."""
        return self.head.logits([self._row(question, reply) for reply in replies])[:, 0].tolist()

    def _row(self, question: Question, reply: str) -> Row:
        messages = [*question.messages, {"role": "assistant", "content": reply}]
        limit = self.head.blueprint.options.max_length
        try:
            with collected():  # the template's notices are about training, so they are dropped
                ids = self.encoder.one_row(Conversation(messages, [len(messages) - 1])).ids
        except BadRow as error:
            raise Failed(f"--reward_model cannot read a conversation, which {error}") from error
        except FarOver:
            ids = None
        if ids is None or (limit and len(ids) > limit):
            raise Failed(f"--reward_model takes {limit:,} tokens, and a reply with its prompt has more")
        return scored_row(ids)
