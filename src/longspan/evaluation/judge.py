"""`--judge_model`: a local model grades each reply against the expected answers. It does not read the document."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.questions import check_length
from longspan.dataset.reading.messages import Conversation, pair
from longspan.evaluation.answers import JUDGE, REASONING_TOKENS, answers_to
from longspan.evaluation.loaded import Loaded
from longspan.evaluation.reply import Sampling
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.text import counted

Case = tuple[str, Sequence[str], str]  # a question, its accepted answers and a reply

_TASK = (
    "You grade a student's replies. A reply is right if it gives the same answer as the correct one, in any words. It "
    "is wrong if it gives another answer, or none. Say only Yes or No.\n\n"
)
_SHOWN = [
    (("Who signed the lease?", ["Ann Lee"], "The lease was signed by Tom Ray."), "No"),
    (("How long is the trip?", ["two hours"], "The trip takes 2 hours by train."), "Yes"),
    (("What does a ticket cost?", ["$15"], "According to the text, a ticket costs $15."), "Yes"),
    (("When does the shop open?", ["at nine"], "To find that out, we need to read the text."), "No"),
]
_CONTROLS = [
    (("What is the rent?", ["$900"], "The rent is $900 a month."), 1),
    (("What is the rent?", ["$900"], "The rent is $450 a month."), 0),
    (("Where is the key?", ["in the attic"], "It was moved to the attic."), 1),
    (("Where is the key?", ["in the attic"], "The key is in the garage."), 0),
    (("Who chaired the meeting?", ["Maria Stone"], "Maria Stone did."), 1),
    (("Who chaired the meeting?", ["Maria Stone"], "I do not know."), 0),
    (("Why was the flight late?", ["a storm"], "It was late because of a storm."), 1),
    (("Why was the flight late?", ["a storm"], "The pilot was ill."), 0),
]
_VERDICT = re.compile(r"\W*(?:(yes)|no)\b", re.IGNORECASE)


def check_judge(loaded: Loaded) -> None:
    """Refuse a model that cannot grade plain cases. A small one may say Yes to everything."""
    if (right := sum(_grade(loaded, case) == wanted for case, wanted in _CONTROLS)) < len(_CONTROLS) - 1:
        raise Refused(
            f"--judge_model {loaded.trained.name} graded only {right} of {len(_CONTROLS)} plainly right or wrong "
            "replies correctly, so its grades would mislead. Use a larger chat model, or leave it out."
        )


def grade_all(loaded: Loaded, answers: list[dict[str, Any]], report: Callable[[int], None]) -> None:
    """Add the score `judge` to the replies in each model's `answers`. Equal replies are graded once."""
    rows = [row for each in answers for row in each["replies"]]
    cases = [(row["question"], tuple(row["answers"]), row["answered"]) for row in rows]
    grades: dict[Case, float | None] = {}
    for done, case in enumerate(cases, 1):
        if case[1] and case not in grades:
            grades[case] = _grade(loaded, case)
        report(done)
    for row, case in zip(rows, cases, strict=True):
        row |= {} if grades.get(case) is None else {JUDGE: grades[case]}
    for each in answers:
        each["metrics"].append(JUDGE)
    if missed := sum(bool(row["answers"]) and JUDGE not in row for row in rows):
        notify(
            f"The judge's score leaves out {counted(missed, 'row')}: too long for it, or it said neither Yes nor No."
        )


def _grade(loaded: Loaded, case: Case) -> float | None:
    encoder = loaded.trained.encoder
    messages = [turn for shown, verdict in _SHOWN for turn in pair(_asked(*shown), verdict)]
    messages[0]["content"] = _TASK + messages[0]["content"]
    try:
        asked = encoder.asked(Conversation([*messages, {"role": "user", "content": _asked(*case)}], []))
        check_length(len(asked.ids), loaded.trained.limit, encoder)
    except BadRow:
        return None
    verdict = _VERDICT.match(answers_to(loaded, [asked], Sampling(6 + REASONING_TOKENS * encoder.may_reason))[0][2])
    return float(bool(verdict[1])) if verdict else None


def _asked(question: str, answers: Sequence[str], reply: str) -> str:
    return (
        f"Question: {question}\nCorrect answer: {' OR '.join(answers)}\nStudent's reply: {reply}\n\n"
        "Does the student's reply give the correct answer?"
    )
