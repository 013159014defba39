"""GRPO: sample several replies to each prompt, and make those with a higher reward than the others more likely."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longspan.batch.row import BadRow, Row
from longspan.dataset.cache import Extras
from longspan.dataset.encode import Asked, Encoder
from longspan.dataset.fit import Encoded
from longspan.dataset.load import Data
from longspan.dataset.questions import Question, question_at
from longspan.dataset.reading import keys
from longspan.dataset.reading.layouts import Reading, Tokens
from longspan.dataset.reading.messages import Conversation, read_turns, role_of
from longspan.dataset.reading.values import is_empty
from longspan.dataset.visuals.media import readable
from longspan.engine.tiled.heads import Logprobs
from longspan.objectives.base import Forward, Score, Scores, StepLoss, TokenScores
from longspan.objectives.graded import expected_by, given_prompt, said_in, written_in
from longspan.objectives.grpo_loss import Floats, advantages_of, divisors_of, reply_loss, spread, total_rewards
from longspan.objectives.online import Ids, Online, joined, prompt_in, stored
from longspan.objectives.rewards import DEFAULT, FORMAT, find_rewards, without_answer_tags
from longspan.scores.metrics import BUILT_IN, Metric, Sample
from longspan.utils.errors import Failed, Refused


@dataclass(frozen=True, kw_only=True)
class Sampled(Row):
    """A prompt with one sampled reply. It has no labels if it would give no gradient."""

    advantage: float
    divisor: int
    facts: Mapping[str, float]  # its value of each metric, or NaN
    shown: dict[str, Any]  # its line of completions.jsonl
    logprobs: dict[str, Tensor] = field(default_factory=dict)  # "sampled" and "reference", from a step's first update


class Grpo(Online):
    metrics = (
        "reward",
        "reward_std",
        "frac_reward_zero_std",
        "kl",
        "completions/mean_length",
        "completions/clipped_ratio",
    )
    _rewards: dict[str, Metric]

    @property
    def updates(self) -> int:
        return self.options.num_iterations

    def describe(self) -> dict[str, str]:
        options = self.options
        return {
            "objective": f"grpo, {options.loss_type} loss, beta {options.beta:g}",
            "sampling": f"{options.num_generations} replies to a prompt, each of up to "
            f"{options.max_completion_length:,} tokens, at temperature {options.temperature:g}",
            "rewards": ", ".join(filter(None, [*options.reward_funcs, options.reward_model]))
            or "the score that fits each row's answer",
        }

    def identity(self) -> list[Any]:
        return [*super().identity(), self._has_own_rewards]

    def read(self, record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
        """The answer is optional, may stand beside `messages`, and may be anything that the user's function reads."""
        answers = [key for key in keys.ANSWERS if not is_empty(record.get(key))]
        rest = {key: value for key, value in record.items() if key not in keys.ANSWERS}
        if chat := next((key for key in keys.TURNS if not is_empty(rest.get(key))), None):
            turns = read_turns(rest[chat], chat)
            if turns and role_of(turns[-1]) == "assistant":
                answers = []
            elif answers:
                rest = {key: value for key, value in rest.items() if key != chat} | {"prompt": turns}
        try:
            reading = super().read(rest | {key: record[key] for key in answers[:1]}, spelled)
        except BadRow:
            if not answers or not self._has_own_rewards:
                raise
            reading = super().read(rest, spelled)
        if reading.clues and reading.clues.lost_text and self._has_own_rewards:
            reading.clues.lost_text += ". If only a reward function reads it, add --ignore_unused_text true"
        return reading._replace(columns={spelled.get(key, key): value for key, value in record.items()})

    def encode(self, encoder: Encoder, reading: Reading) -> Iterator[Encoded]:
        example, document = reading.example, None
        assert isinstance(example, Tokens | Conversation)
        if isinstance(example, Conversation):
            question = question_at(encoder, example, len(example.messages) - 1, is_scored=True)
            document = _spelled(example.document.strip())[1:-1] if example.document else None
        else:
            question = Question([], list(filter(None, [encoder.decode(example.labels)])), [], "")
        payload = _spelled(question._replace(columns=reading.columns or {})._asdict())
        yield stored(encoder, example, False, Extras(payload=payload, payload_document=document))

    def check_data(self, data: Data, functions: Mapping[str, Callable[..., Any]]) -> None:
        columns, unanswered = dict[str, None](), None
        for row in (row for rows in (data.documents.once_each(), data.held_out) for row in rows):
            question = _question_in(row)
            columns |= dict.fromkeys(question.columns)
            if self.options.reward_model and not question.messages:
                raise Refused(f"{row.place} is token ids, which --reward_model cannot read. Give the rows as text.")
            if self.options.reward_model and row.visuals:
                raise Refused(f"{row.place} has images, which --reward_model cannot read. Use --reward_funcs.")
            unanswered = unanswered or (not question.answers and row.place)
        self._rewards = find_rewards(self.options, columns, functions)
        if unanswered and not self._has_own_rewards and self._rewards.keys() - {FORMAT}:
            raise Refused(
                f"{unanswered} has no answer, so its replies cannot be rewarded. Add an `answer`, or give a reward of "
                "your own as --reward_funcs FILE.py:function."
            )

    @property
    def _has_own_rewards(self) -> bool:
        return not set(self.options.reward_funcs) <= {*BUILT_IN, DEFAULT, FORMAT}

    def rollout(self, rows: Sequence[Row], step: int | None) -> list[Row]:
        options, count, everyone = self.options, self.options.num_generations, self.actor.world.everyone
        prompts = [prompt_in(row).tolist() for row in rows]
        asked = [Asked(prompt, row.visuals) for prompt, row in zip(prompts, rows, strict=True)]
        replies = self.actor.sample([each for each in asked for _ in range(count)], step)
        groups = [replies[at * count : (at + 1) * count] for at in range(len(rows))]
        # Only the main process calls the rewards: a user's function may have side effects, or be random.
        with self.actor.world.heartbeat.unhurried():
            found = everyone.gather(self._scored(rows, prompts, groups) if self.actor.world.leads else "")[0]
        if isinstance(found, str):
            raise Failed(found)
        scores, shown = found
        rewards = total_rewards(scores, np.array(options.reward_weights or [1.0] * scores.shape[2]))
        advantages, spreads = advantages_of(rewards, options).ravel().tolist(), spread(rewards).ravel().tolist()
        lengths = [0 if options.overlong_filter and self.is_cut(reply) else len(reply) for reply in replies]
        names = [*self._rewards, *(["reward_model"] if options.reward_model else [])]
        sampled: list[Row] = []
        for at, (reply, divisor) in enumerate(zip(replies, divisors_of(lengths, options), strict=True)):
            row, own = rows[at // count], dict(zip(names, scores[divmod(at, count)].tolist(), strict=True))
            facts = {"reward": float(rewards.flat[at]), "reward_std": spreads[at // count]}
            facts |= {"frac_reward_zero_std": not spreads[at // count], "completions/mean_length": len(reply)}
            facts |= {"completions/clipped_ratio": self.is_cut(reply)} | {f"rewards/{x}/mean": own[x] for x in own}
            numbers = {"reward": facts["reward"], "advantage": advantages[at]} | {f"rewards/{x}": own[x] for x in own}
            line = {"source": row.place} | shown[at] | {x: None if math.isnan(y) else y for x, y in numbers.items()}
            ids, labels = joined(prompt_in(row), reply, bool(lengths[at] and (advantages[at] or options.beta)))
            sampled.append(
                Sampled(
                    ids,
                    labels,
                    row.place,
                    visuals=row.visuals,
                    advantage=advantages[at],
                    divisor=divisor,
                    facts=facts,
                    shown=line,
                )
            )
        return sampled

    def _scored(
        self, rows: Sequence[Row], prompts: list[list[int]], groups: list[list[list[int]]]
    ) -> tuple[Floats, list[dict[str, Any]]] | str:
        """Return the scores as [prompts, replies, rewards] and each reply's text, or a reward's fault."""
        scores, shown = [], []
        for row, prompt, replies in zip(rows, prompts, groups, strict=True):
            question = _question_in(row)._replace(ids=prompt)
            samples = [self._sample(question, reply) for reply in replies]
            try:
                found: list[Sequence[float | None]] = [reward(samples) for reward in self._rewards.values()]
            except Failed as error:
                return f"{error}, for {row.place}. Mend the function, and go on with --resume_from_checkpoint auto."
            try:
                if model := self.actor.reward_model:
                    found.append(model.score(question, [self._shown(question, reply) for reply in replies]))
            except Failed as error:
                return (
                    f"{error}, for {row.place}. Remove the row, and start a new run with the checkpoint as --adapters."
                )
            scores.append(np.array(found, np.float64).T)
            shown += [{"question": question.text, "completion": sample.completion} for sample in samples]
        return np.stack(scores), shown

    def _shown(self, question: Question, reply: list[int]) -> str:
        """Return what a user would see of the reply: its text without the reasoning."""
        return said_in(self.actor.encoder, question.ids, self._without_stop(reply))

    def _without_stop(self, reply: list[int]) -> list[int]:
        return reply if self.is_cut(reply) else reply[:-1]

    def _sample(self, question: Question, reply: list[int]) -> Sample:
        encoder, ids = self.actor.encoder, self._without_stop(reply)
        whole = written_in(encoder, question.ids, ids) if encoder.has_tokenizer else encoder.decode(ids)
        said = without_answer_tags(self._shown(question, reply))
        return Sample(said, expected_by(question), given_prompt(encoder, question), whole, reply, question.columns)

    def completions(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [row.shown for row in _sampled(rows)]

    def step_loss(self, rows: Sequence[Row], score: Score, reference: Scores) -> StepLoss:
        temperature, frozen = self.options.temperature or 1.0, self.actor.frozen

        def of(forward: Forward) -> tuple[Tensor, Tensor]:
            own = _sampled(forward.call.documents)
            if frozen and "reference" not in own[0].logprobs:
                with frozen.active() as model:
                    beat = self.actor.world.heartbeat.beat
                    head = Logprobs(temperature=temperature)
                    found = forward.runner.run(model, own, head, forward.call.batches, lambda _: beat()).value
                for row, logprobs in zip(own, found.split([row.trained for row in own]), strict=True):
                    row.logprobs["reference"] = logprobs
            return forward.through(partial(self._summed, own), temperature)

        facts = [row.facts for row in _sampled(rows)]
        known = {name: [x[name] for x in facts if not math.isnan(x[name])] for name in facts[0]}
        tokens = sum(row.trained for row in rows) if frozen else 0
        return StepLoss(of, len(rows), {"kl": tokens}, {name: (sum(x), len(x)) for name, x in known.items()})

    def _summed(self, rows: Sequence[Sampled], scores: TokenScores) -> tuple[Tensor, Tensor]:
        losses, divergences = [], []
        for row, logprobs in zip(rows, scores.logprobs, strict=True):
            sampled = row.logprobs.setdefault("sampled", logprobs.detach())
            loss, kl = reply_loss(logprobs, sampled, row.logprobs.get("reference"), row.advantage, self.options)
            losses.append(loss / row.divisor)
            divergences.append(kl)
        return torch.stack(losses).sum(), torch.stack(divergences).sum()


def _sampled(rows: Sequence[Row]) -> list[Sampled]:
    return [row for row in rows if isinstance(row, Sampled)]


def _spelled(value: Any) -> Ids:
    """Return the value as the bytes of its JSON, which the token cache stores like tokens."""
    return np.frombuffer(readable(json.dumps(value, ensure_ascii=False, default=str)).encode(), np.uint8).astype(
        np.int32
    )


def _question_in(row: Row) -> Question:
    assert row.payload is not None
    return Question(**json.loads(row.payload.astype(np.uint8).tobytes()))
