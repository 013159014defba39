import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from benchmarks.agreement import agreement, scored
from longspan.scores.answer_match import answer_match
from longspan.scores.calls import _bare_keys, _json_calls, _named_json, _python_calls, _tagged
from longspan.scores.choice import chosen, options_in
from longspan.scores.metrics import BUILT_IN, Expected, Sample
from longspan.scores.text import contains, exact_match, f1, rouge_l
from longspan.scores.words import tokens

CITIES = {"A": "Paris", "B": "New York", "C": "York", "D": "Rome"}


def test_exact_match_and_f1():
    assert (exact_match("A.", ["a"]), exact_match("A", ["the"]), f1("", ["x"])) == (1, 0, 0)
    assert [exact_match(*x) for x in (("1.5", ["15"]), ("-5", ["5"]), ("$3,700.", ["x", "$3700"]))] == [0, 0, 1]
    assert f1("十天之内。", ["十天"]) == f1("a buyer", ["seller", "The buyer pays"]) == pytest.approx(2 / 3)


def test_a_number_has_one_spelling():
    spelled = {
        "3700": ["$3,700.00", "three thousand seven hundred", "３７００", "三千七百", "3.7 thousand"],
        "125": ["one hundred and twenty-five", "一百二十五", "125th"],
        "105": ["一百零五"],
        "6500000": ["6.5 million", "650万"],
        "1 2 , 3": ["one two, three"],
        "-5 3 1": ["\N{MINUS SIGN}$5 3-1"],
        "35 percent": ["35%", "35 per cent"],
        "9" * 40: ["9" * 40],
    }
    assert {text: " ".join(tokens(text)) for x in spelled.values() for text in x} == {
        text: number for number, texts in spelled.items() for text in texts
    }


def test_contains_takes_whole_words():
    right = [("The monthly fee is $3,700.", "$3700"), ("within ninety days", "90 days"), ("期限是十天。", "10天")]
    right += [("서울입니다", "서울"), ("It is Ann's.", "ann"), (":-)", ":-)")]
    wrong = [("$13700", "$3700"), ("3700.5", "3700"), ("I do not know", "no"), ("三十天", "十天"), ("x", "?")]
    assert [x for x in right if not contains(x[0], ["other", x[1]])] == []
    assert [x for x in wrong if contains(x[0], [x[1]])] == []


FEE, COVERED = "What is the monthly fee?", "Is flood damage covered?"


@pytest.mark.parametrize(
    ("question", "answer", "right", "wrong"),
    [
        (FEE, "$3700", ["The monthly fee is $3700.", "3,700 dollars"], ["$37,000", "It is not $3700.", ""]),
        (FEE, "The monthly fee is $3700.", ["$3700", "It's $3,700."], ["The monthly fee is $3900."]),
        ("When?", "March 1, 2024", ["On 1st March 2024."], ["March 2, 2024", "1 May 2024"]),
        ("What was the score?", "3-1", ["They won 3-1."], ["1-3"]),
        ("Why is it late?", "A pipe leaked.", ["Because of leaking pipes."], ["No pipe leaked.", "A pipe froze."]),
        ("Which annex?", "Annex A", ["It is in Annex A."], ["Annex B"]),
        ("Which language?", "C++", ["It is written in C++."], ["It is written in C."]),
        (
            "Who?",
            "Old Tom signed the long lease today",
            ["Old Tom signed the lease today"],
            ["Old Ann signed the long lease today"],
        ),
        ("The fee is $9. What is due?", "A fee of $9 is payable.", ["A $9 fee is payable."], ["$8 is payable."]),
        (
            COVERED,
            "No.",
            ["No, it is excluded.", "Fire is covered, but flood damage isn't."],
            ["Yes, no limit.", "Nobody"],
        ),
        (
            COVERED,
            "no",
            ["The answer is no."],
            ["I do not know if flood damage is covered.", "Flood damage is covered."],
        ),
        (COVERED, "Yes, in full.", ["Yes", "Flood damage is covered."], ["No.", "It rains.", COVERED]),
        ("Which version?", "2.1", ["Version 2.1."], ["Version 2.1.2."]),
        (
            "Who pays for heating?",
            "The landlord",
            ["Clause 4 says who pays for heating. The landlord does."],
            ["The tenant pays for heating. Water is the landlord's."],
        ),
        (
            FEE,
            "$90",
            ["The monthly fee was cut. It is $90.", "The monthly fee was $99. So with the rebate, $90."],
            ["We need to add it up. Parking is $90."],
        ),
        ("Who?", '{"a": "Ann", "b": "Tom"}', ['So: {"b":"Tom","a":"Ann"}'], ['{"a": "Tom", "b": "Ann"}']),
        ("Is it relevant?", "relevant", ["Relevant."], ["non-relevant", "not_relevant"]),
        ("Which house?", "No. 5", ["House 5."], ["No."]),
        ("总部位于哪里？", "总部位于北京。", ["北京", "在北京市"], ["总部位于南京，在北方。"]),
        ("可以养狗吗？", "不可以", ["不可以。", "租客不可以养狗"], ["可以。", "租客可以养狗"]),
    ],
)
def test_answer_match(question, answer, right, wrong):
    assert [reply for reply in right + wrong if answer_match(reply, ["zebra", answer], question)] == right


def test_the_default_score_agrees_with_the_labels_of_real_replies():
    rows = scored("held_out")
    assert len(rows) == 96 and agreement(rows, "answer_match") >= 0.9 > 0.5 > agreement(rows, "exact_match")


def test_rouge_l_is_the_librarys_and_reads_every_script():
    answer, reply = "The board met on 3 May, and didn't approve the plan.", "On 3 May the board approved a plan"
    assert 0 < rouge_l(reply, ["Nothing.", answer]) == RougeScorer(["rougeL"]).score(answer, reply)["rougeL"].fmeasure
    assert rouge_l("董事会否决计划", ["董事会批准了计划。"]) == pytest.approx(2 * 5 / (7 + 8))
    assert rouge_l("Совет отклонил план", ["совет принял план"]) == pytest.approx(2 / 3)
    assert (rouge_l("किताब पढ़ो", ["किताब लिखो"]), rouge_l("", ["x"])) == (0.5, 0)


@pytest.mark.parametrize(
    ("labels", "replies"),
    [
        ("B", ["B", "b.", "(B)", "**B**", "B. New York", "B because it is larger", "It is New York.", "答案是B"]),
        ("B", ["A good guess is option B.", "A is wrong. The answer is (B).", r"\boxed{B}", "The best one is B."]),
        ("B", ["A. Paris: no\nB. New York: yes\nAnswer: B", "Option A is too small, so I choose B."]),
        ("A", ["A", "A) Paris", "The answer is A.", "A is right", "A city like Paris."]),
        ("AC", ["A, C", "AC", "The answer is A or C."]),
        ("", ["A hard question.", "Paris or Rome", "A. Paris\nB. New York\nC. York", "", "Both", "The answer is E."]),
    ],
)
def test_the_chosen_option(labels, replies):
    assert [reply for reply in replies if chosen(reply, CITIES) != set(labels)] == []


def test_options_come_from_the_row_or_from_the_prompt():
    prompt = "A. Rent\nB. Term\nC. Notice\n\nWhere?\n(A) Paris (B) Rome\nGive a letter."
    assert options_in(prompt, "B") == {"A": "Paris", "B": "Rome"}
    assert options_in(prompt, "Rome") == options_in("Which vitamin?", "B") == {}
    assert options_in("Where?\n1. Paris\n2. Rome", "2", ["Paris", "Rome"]) == {"1": "Paris", "2": "Rome"}
    row = Expected(["Rome"], options=options_in("Where?\nA. Paris\nB. Rome", "Rome", ["Paris", "Rome"]))
    assert BUILT_IN["choice"]([Sample(x, row, "", x, [], {}) for x in ("B", "In Rome.", "A", "?")]) == [1, 1, 0, 0]


def test_the_default_score_follows_the_kind_of_row():
    rows = [Expected(["90 days"]), Expected(["word " * 30]), Expected(["字" * 30]), Expected(["B"], options=CITIES)]
    assert [row.fitting[0] for row in rows] == ["answer_match", "rouge_l", "answer_match", "choice"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*"{}()[]\"':,.=-$ \nAB1９٣²十é", "no", "million", "call:f", "name"])).map("".join))
def test_no_text_makes_a_score_fail(text):
    for read in (_json_calls, _named_json, _tagged, _python_calls, _bare_keys):
        sample = Sample(text, Expected([text], text, CITIES, read), "", text, [], {})
        found = {name: metric([sample])[0] for name, metric in BUILT_IN.items()}
        assert all(0 <= value <= 1 for value in found.values())
        assert found["answer_match"] == found["contains"] == found["exact_match"] == found["tool_calls"] == 1
