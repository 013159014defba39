"""The task `answers`: generates a reply to every question, and scores it."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from longspan.batch.prefix_tree import Tokens
from longspan.batch.visual import keys_of
from longspan.dataset.encode import Asked
from longspan.dataset.questions import Question, Questions
from longspan.evaluation.documents import document_numbers
from longspan.evaluation.loaded import Loaded
from longspan.evaluation.reply import Reply, Sampling, batches, replies
from longspan.evaluation.trained import Trained
from longspan.objectives.graded import expected_by, given_prompt, said_in
from longspan.objectives.preferred import read_preferred
from longspan.options.evaluation import EvalOptions
from longspan.scores.functions import find_metrics
from longspan.scores.metrics import BUILT_IN, Sample
from longspan.utils.errors import Failed, Refused
from longspan.utils.notices import notify

JUDGE, MIXED = "judge", "mixed"  # the name of the judge's score, and of a main score that differs from row to row
REASONING_TOKENS = 4096  # extra reply tokens for a model that may think before it answers
_NEW_TOKENS = 64
_ALWAYS = ("exact_match", "f1")
_NEEDS = {"choice": "is a multiple-choice question", "tool_calls": "calls a tool", "tool_names": "calls a tool"}
# The keys of the results, which a score cannot have as its name.
_TAKEN = {*Reply._fields, "source", "document", "question", "answers", "answered", "main_metric", "main_score"}
_TAKEN |= {"metrics", "failures", "rows_scored", "by_length", "replies", "loss", "needle", JUDGE}


class Answers:
    """Consecutive questions about one document share its KV cache, and are answered as one batch."""

    def __init__(self, trained: Trained, options: EvalOptions, only: set[int] | None = None) -> None:
        read = read_preferred if trained.reads_preferences else None
        questions = Questions(trained.blueprint.options, trained.encoder, trained.limit, True, only, read)
        self._questions = questions
        room = max(_NEW_TOKENS, 2 * questions.longest_answer) + REASONING_TOKENS * trained.encoder.may_reason
        self._sampling = Sampling(options.max_new_tokens or room)
        self.size, self.prompts = len(questions), questions.prompts
        fitting: set[str] = set()
        columns: dict[str, None] = {}

        def prompts() -> Iterator[tuple[Any, Tokens]]:
            for question in questions:
                fitting.update(expected_by(question).fitting)
                columns.update(dict.fromkeys(question.columns))
                yield question.record, keys_of(*question.asked)

        self._documents = document_numbers(prompts())
        self._asked = find_metrics([x for x in options.metrics if x != JUDGE], columns)
        _check(self._asked, fitting, options)
        self._main = next((JUDGE if x == JUDGE else next(iter(self._asked)) for x in options.metrics), None)
        usual = [name for name in BUILT_IN if name in fitting or (fitting and name in _ALWAYS)]
        self._names = list(dict.fromkeys([*self._asked, *usual]))

    def run(self, loaded: Loaded, report: Callable[[int], None]) -> dict[str, Any]:
        rows: list[dict[str, Any]] = []
        failures: dict[str, str] = {}
        for (question, (found, ids, said)), document in zip(self._answered(loaded), self._documents, strict=True):
            expected, prompt = expected_by(question), given_prompt(loaded.trained.encoder, question)
            sample = Sample(said, expected, prompt, found.response, ids, question.columns)
            # Only one rank calls the user's functions, which may have side effects.
            scored = self._scores(sample, question.place, failures) if loaded.ranks.rank == 0 else {}
            scores, failures = loaded.ranks.gather((scored, failures))[0]
            if failures and not rows:  # nothing is lost by stopping now
                raise Failed(next(iter(failures.values())))
            row = {"source": question.place, "document": document, "question": question.text}
            row |= {"answers": question.answers, "answered": said, **found._asdict(), **scores}
            rows.append(row | {"main_metric": next(iter(expected.fitting), None)})
            report(len(rows))
        return {"main_metric": self._main, "metrics": [*self._names], "failures": failures, "replies": rows}

    def _answered(self, loaded: Loaded) -> Iterator[tuple[Question, tuple[Reply, list[int], str]]]:
        for batch in batches(loaded, self._questions):
            yield from zip(batch, answers_to(loaded, [x.asked for x in batch], self._sampling), strict=True)

    def _scores(self, sample: Sample, place: str, failures: dict[str, str]) -> dict[str, float]:
        """A function that fails is added to `failures` and not called again, so that the replies are not lost."""
        usual = (*sample.expected.fitting, *_ALWAYS)
        scores = {}
        for name, metric in ({x: BUILT_IN[x] for x in usual} | self._asked).items():
            try:
                if name not in failures and (value := metric([sample])[0]) is not None:
                    scores[name] = value
            except Failed as error:
                failures[name] = f"{error}, for {place}. Mend the function, or leave it out of --metrics."
                notify(f"The score {name} has failed, and is left out.")
        return scores


def answers_to(loaded: Loaded, prompts: list[Asked], sampling: Sampling) -> list[tuple[Reply, list[int], str]]:
    """Return each reply, its tokens, and its text after the reasoning."""
    return [
        (found, ids, said_in(loaded.trained.encoder, prompt.ids, ids[: len(ids) - (found.finish_reason == "stop")]))
        for prompt, (found, ids) in zip(prompts, replies(loaded, prompts, sampling), strict=True)
    ]


def summarised(found: dict[str, Any], both: list[dict[str, Any]]) -> dict[str, Any]:
    """Add the mean scores to the answers of one of `both` models. A score that failed for either gets no mean."""
    names = [name for name in found["metrics"] if not any(name in each["failures"] for each in both)]
    asked = {"main_metric": found["main_metric"]} if found["main_metric"] in names else {}
    rows = [row | asked for row in found["replies"]]
    rows = [row | {"main_score": row.get(row["main_metric"])} for row in rows]
    mains = {x["main_metric"] for x in rows if x["main_score"] is not None}
    # Tokenizers differ, so both models' rows go by their length for the first.
    lengths, bins = {x["source"]: x["prompt_tokens"] for x in both[0]["replies"]}, defaultdict(list)
    for row in rows:
        if row["main_score"] is not None:
            bins[(lengths.get(row["source"], row["prompt_tokens"]) - 1).bit_length()].append(row)
    by_length = [
        {"from": 2**power // 2 + 1, "to": 2**power, "rows": len(each), "main_score": _mean(each, "main_score")}
        for power, each in sorted(bins.items())
    ]
    means = {name: _mean(rows, name) for name in ("main_score", *names)}
    main = MIXED if len(mains) > 1 else next(iter(mains), None)
    scored = sum(any(name in row for name in names) for row in rows)
    summary = {"main_metric": main, **means, "metrics": names, "rows_scored": scored, "by_length": by_length}
    return summary | {"failures": found["failures"], "replies": rows}


def _mean(rows: list[dict[str, Any]], name: str) -> float | None:
    values = [row[name] for row in rows if row.get(name) is not None]
    return statistics.fmean(values) if values else None


def _check(asked: Mapping[str, Any], fitting: set[str], options: EvalOptions) -> None:
    if not fitting and (asked.keys() & BUILT_IN or options.judge_model or not (asked or options.compare)):
        raise Refused("No row has an answer to compare a reply with. Use --tasks loss, or `infer` for the replies.")
    for name in asked:
        if name in _TAKEN:
            raise Refused(f"The results already have a key called {name}. Rename your function.")
        if name in _NEEDS and name not in fitting:
            raise Refused(f"--metrics {name} has nothing to score, as no row {_NEEDS[name]}. Leave it out.")
