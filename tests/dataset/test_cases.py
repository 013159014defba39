"""Data layouts that are easy to train wrongly, run through `longspan data`. ⟦ ⟧ marks what is trained."""

import itertools
import json
from functools import cache

import pytest
from transformers import GenerationConfig

from longspan.commands.cli import main
from tests.dataset.helpers import decoded
from tests.dataset.published import published
from tests.helpers import chat, tiny_config, write_jsonl

DEED, ASKED, REPLY, THOUGHT = "Deed: the plot is 40 acres.", "How large?", "40 acres.", "It is stated."
SECOND = "Who owns it?", "Ada."
SCHEMA = {"type": "object", "properties": {"page": {"type": "integer", "description": "Which."}}, "required": ["page"]}
TOOL = {"name": "read_page", "description": "Reads.", "parameters": SCHEMA}
CALL = {"name": "read_page", "arguments": {"page": 7}}
USER, ANSWER = chat(ASKED, REPLY)["messages"]
END, BLOCK, EMPTY = "<|im_end|>", f"<think>\n{THOUGHT}\n</think>\n\n", "<think>\n\n</think>\n\n"
OPENS = "<|im_start|>assistant\n"
CALLED = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>{END}"


def replying(**reply):
    return {"messages": [USER, {"role": "assistant"} | reply]}


def sharegpt(*turns, **more):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]} | more


def agent(call):
    turns = ("human", ASKED), ("function_call", call), ("observation", "Found."), ("gpt", REPLY)
    return sharegpt(*turns, tools=json.dumps([TOOL]))


def asking(*questions):
    return [f"user\n{DEED}\n\n{asked}{END}\n{OPENS}⟦{reply}{END}⟧" for asked, reply in questions]


BOTH = (ASKED, REPLY), SECOND
# Each case: the template, the record, the flags, and for each row an excerpt with all its trained text.
CASES = {
    "a masked part": (
        "qwen2_5",
        replying(content=[{"type": "text", "text": "4 acres.", "train": False}, {"type": "text", "text": " No: 40."}]),
        "",
        [f"{OPENS}4 acres.⟦ No: 40.{END}⟧"],
    ),
    "a stop token in the next turn": ("glm4moe", chat(ASKED, REPLY), "", [f"⟦\n<think></think>\n{REPLY}<|user|>⟧"]),
    "and after an opened think block": ("glm5", chat(ASKED, REPLY), "", [f"<think>⟦</think>{REPLY}<|user|>⟧"]),
    "and after a call": (
        "glm4moe",
        replying(content=None, tool_calls=[{"function": CALL}]) | {"tools": [{"type": "function", "function": TOOL}]},
        "",
        [
            "⟦\n<think></think>\n<tool_call>read_page\n<arg_key>page</arg_key>\n<arg_value>7</arg_value>\n"
            "</tool_call><|observation|>⟧"
        ],
    ),
    "a mark outranks the flag": (
        "qwen2_5",
        {"messages": [{"role": "system", "content": "S"}, USER, ANSWER | {"loss": False}, *chat(*SECOND)["messages"]]},
        "--loss_scale all",
        [
            f"⟦<|im_start|>system\nS{END}\n<|im_start|>user\n{ASKED}{END}\n{OPENS}⟧{REPLY}{END}"
            f"⟦\n<|im_start|>user\nWho owns it?{END}\n{OPENS}Ada.{END}\n⟧"
        ],
    ),
    "a reply in two messages": (
        "qwen3",
        {"messages": [USER, {"role": "assistant", "content": BLOCK, "loss": False}, ANSWER]},
        "",
        [f"{ASKED}{END}\n{OPENS}{BLOCK}⟦{REPLY}{END}⟧"],
    ),
    "rendered text": ("qwen2_5", {"text": f"{OPENS}{REPLY}{END}\n"}, "", [f"⟦<s>{OPENS}{REPLY}{END}\n⟧"]),
    "an empty think block": ("qwen3", chat(ASKED, REPLY), "", [f"⟦{EMPTY}{REPLY}{END}⟧"]),
    "that is masked": ("qwen3", chat(ASKED, REPLY), "--loss_scale ignore_empty_think", [f"{EMPTY}⟦{REPLY}{END}⟧"]),
    "a mask for each turn": (
        "qwen2_5",
        sharegpt(("human", ASKED), ("gpt", "4."), ("human", "Sure?"), ("gpt", REPLY), loss_mask=[0, 0, 0, 1]),
        "",
        [f"⟦{REPLY}{END}⟧"],
    ),
    "options": (
        "qwen2_5",
        {"context": DEED, "question": ASKED, "choice_A": "4", "choice_B": "40", "answer": "B"},
        "",
        asking((f"{ASKED}\nA. 4\nB. 40", "B")),
    ),
    "questions as a Python list beside a placeholder": (
        "qwen2_5",
        {"input": DEED, "title": "T", "qa_pairs": str([{"Q": x, "A": y} for x, y in BOTH]), "output": "none"},
        "",
        asking(*BOTH),
    ),
    "instructions and outputs": (
        "qwen2_5",
        {"instructions": [ASKED, SECOND[0]], "outputs": [REPLY, SECOND[1]], "input": DEED, "evaluation": "f1"},
        "",
        asking(*BOTH),
    ),
    "questions as lists": (
        "qwen2_5",
        {"document": DEED, "questions": [ASKED, SECOND[0]], "answers": [REPLY, SECOND[1]]},
        "",
        asking(*BOTH),
    ),
    "functions": (
        "qwen2_5",
        replying(function_call=CALL | {"arguments": '{"page": 7}'}) | {"functions": [TOOL]},
        "",
        [f"⟦{CALLED}⟧"],
    ),
    "a reasoning column": (
        "qwen3",
        {"question": ASKED, "reasoning_content": THOUGHT, "answer": REPLY},
        "",
        [f"⟦{BLOCK}{REPLY}{END}⟧"],
    ),
    "parts with a value": (
        "qwen3",
        {
            "messages": [
                {"role": role, "content": [{"type": "text", "value": text}], "loss_weight": float(text == REPLY)}
                for role, text in zip(["user", "assistant"] * 2, [*SECOND, ASKED, REPLY], strict=True)
            ]
        },
        "",
        [f"Ada.{END}\n<|im_start|>user\n{ASKED}{END}\n{OPENS}⟦{EMPTY}{REPLY}{END}⟧"],
    ),
    "reasoning before a call": (
        "qwen3",
        agent(f"<think>\n{THOUGHT}\n</think>\n{json.dumps(CALL)}"),
        "",
        [
            f"⟦{BLOCK}{CALLED}⟧\n<|im_start|>user\n<tool_response>\nFound.\n</tool_response>{END}\n"
            f"{OPENS}⟦{EMPTY}{REPLY}{END}⟧"
        ],
    ),
    "reasoning that the template strips": (
        "deepseek_r1_distill",
        chat(ASKED, BLOCK + REPLY),
        "",
        [f"<think>\n⟦{THOUGHT}\n</think>\n\n{REPLY}<｜end▁of▁sentence｜>⟧"],
    ),
    "reasoning in each turn": (
        "qwen3",
        {"messages": [USER, ANSWER | {"reasoning_content": THOUGHT}, *chat(SECOND[0], BLOCK + "Ada.")["messages"]]},
        "--split_turns true",
        [
            f"⟦{BLOCK}{REPLY}{END}⟧",
            f"{OPENS}{REPLY}{END}\n<|im_start|>user\nWho owns it?{END}\n{OPENS}⟦{BLOCK}Ada.{END}⟧",
        ],
    ),
}

BRIDGE = "Bridge", ["It opened in 1871.", " It has five arches."]
TOWER = "Tower", ["It was finished in 1640."]
TITLED = "Bridge\nIt opened in 1871. It has five arches.\n\nTower\nIt was finished in 1640."
QA = {"question": ASKED, "answer": REPLY}
OPTIONS = {"context": DEED, "question": ASKED, "options": ["4", "forty"]}
RENDERED = f"<|im_start|>system\nBe exact.{END}\n<|im_start|>user\n{ASKED}{END}\n{OPENS}"
TRACE = [
    f"user\n{ASKED}{END}\n{OPENS}⟦{BLOCK}I will look.\n{CALLED}⟧\n<|im_start|>user\n<tool_response>\nFound.\n"
    f"</tool_response>{END}\n{OPENS}⟦{EMPTY}{REPLY}{END}⟧"
]
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ASKED}]},
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": THOUGHT}], "encrypted_content": "x"},
    {
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": "I will look."}],
    },
    {"type": "function_call", "call_id": "c", "name": "read_page", "arguments": '{"page": 7}'},
    {"type": "function_call_output", "call_id": "c", "output": "Found."},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": REPLY, "annotations": []}]},
]


def about(document):
    return [f"user\n{document}\n\n{ASKED}{END}\n{OPENS}⟦{REPLY}{END}⟧"]


CASES |= {
    "passages as objects": (
        "qwen2_5",
        QA
        | {
            "ctxs": [
                {"id": "7", "text": "".join(x), "title": title, "score": "81.5", "is_gold": True}
                for title, x in (BRIDGE, TOWER)
            ]
        },
        "",
        about(TITLED),
    ),
    "titled sentences": ("qwen2_5", QA | {"context": [BRIDGE, TOWER], "facts": [["Bridge", 0]]}, "", about(TITLED)),
    "as an object of lists": (
        "qwen2_5",
        QA | {"context": {"title": ["Bridge", "Tower"], "sentences": [BRIDGE[1], TOWER[1]]}},
        "",
        about(TITLED),
    ),
    "under an unknown key": ("qwen2_5", QA | {"hits": [BRIDGE, TOWER]}, '--columns {"hits":"context"}', about(TITLED)),
    "a table's row keeps its numbers": (
        "qwen2_5",
        QA | {"context": {"Plot": "A", "Acres": 40}},
        "",
        about("Plot: A\nAcres: 40"),
    ),
    "a passage keeps its facts": (
        "qwen2_5",
        QA | {"docs": [{"text": DEED, "year": 2021}]},
        "",
        about(f"{DEED}\nyear: 2021"),
    ),
    "an empty cell keeps its place": (
        "qwen2_5",
        QA | {"context": [["A", "B"], ["", 4]]},
        "",
        about("| A | B |\n|  | 4 |"),
    ),
    "an answer beside its evidence": (
        "qwen2_5",
        {"document": DEED, "question": {"text": ASKED}, "answer": {"context": DEED, "answer": REPLY}},
        "",
        about(DEED),
    ),
    "results in the order of their calls": (
        "qwen2_5",
        {
            "reasoning": {"effort": "low"},
            "text": {"format": {"type": "text"}},
            "input": [
                ITEMS[0],
                *(ITEMS[3] | {"call_id": x, "weight": 0} for x in "ab"),
                *(ITEMS[4] | {"call_id": x, "output": x} for x in "ba"),
                ITEMS[5],
            ],
        },
        "",
        [f"a\n</tool_response>\n<tool_response>\nb\n</tool_response>{END}\n{OPENS}⟦{REPLY}{END}⟧"],
    ),
    "steps that are dropped by name": (
        "qwen2_5",
        QA | {"paragraphs": [{"idx": 0, "paragraph_text": DEED}], "steps": [{"question": "Which?", "answer": "A"}]},
        '--columns {"steps":"_"}',
        about(DEED),
    ),
    "keys that end in _text": (
        "qwen2_5",
        {
            "document": DEED,
            "questions": [
                {
                    "question_text": x,
                    "responses": [{"by": "1", "response_text": y}, {"response_text": "It is not at all known."}],
                }
                for x, y in BOTH
            ],
        },
        "",
        asking(*BOTH),
    ),
    "speakers, and two lists of questions": (
        "qwen2_5",
        {"general": [QA], "specific": [QA], "meeting_transcripts": [{"speaker": x, "content": "Aye."} for x in "AB"]},
        "",
        about("A: Aye.\n\nB: Aye.") * 2,
    ),
    "a paper": (
        "qwen2_5",
        {
            "title": "Plots",
            "abstract": "We measure.",
            "full_text": [{"section_name": "Method", "paragraphs": [DEED, "So it is."]}],
            "qas": [
                {
                    "question": ASKED,
                    "answers": [
                        {
                            "answer": {
                                "unanswerable": False,
                                "extractive_spans": [],
                                "yes_no": None,
                                "free_form_answer": REPLY,
                                "evidence": [DEED],
                            }
                        }
                    ],
                }
            ],
        },
        "",
        about(f"Plots\n\nWe measure.\n\nMethod\n{DEED}\nSo it is."),
    ),
    "a thought that repeats the reply": (
        "qwen3",
        replying(
            content=f"{THOUGHT}\n\nls -l the big folder now.",
            thought=f"{THOUGHT}\n",
            action="ls -l the big folder now.",
        ),
        "",
        [f"⟦{EMPTY}{THOUGHT}\n\nls -l the big folder now.{END}⟧"],
    ),
    "options that are counted from 1": (
        "qwen2_5",
        OPTIONS | {"gold": 2},
        '--columns {"gold":"answer_from_1"}',
        asking((f"{ASKED}\nA. 4\nB. forty", "B")),
    ),
    "a transcript as the prompt": (
        "qwen2_5",
        {"prompt": f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: {ASKED}\n\nAssistant:", "completion": f" {REPLY}"},
        "",
        [f"user\nHi{END}\n{OPENS}Hello{END}\n<|im_start|>user\n{ASKED}{END}\n{OPENS}⟦{REPLY}{END}⟧"],
    ),
    "a reasoning part with a value": (
        "qwen3",
        replying(content=[{"type": "reasoning", "value": THOUGHT}, {"type": "text", "value": REPLY}]),
        "",
        [f"⟦{BLOCK}{REPLY}{END}⟧"],
    ),
    "reasoning, a sentence and a tagged call": (
        "qwen3",
        agent(f"{BLOCK}I will look.\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>"),
        "",
        TRACE,
    ),
    "Anthropic's parts": (
        "qwen3",
        {
            "system": [{"type": "text", "text": "Be exact.", "cache_control": {"type": "ephemeral"}}],
            "tools": [{"name": "read_page", "input_schema": SCHEMA}],
            "messages": [
                USER,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": THOUGHT, "signature": "x" * 2000},
                        {"type": "text", "text": "I will look."},
                        {"type": "tool_use", "id": "c", "name": "read_page", "input": {"page": 7}},
                    ],
                },
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "Found."}]}
                    ],
                },
                ANSWER,
            ],
        },
        "",
        TRACE,
    ),
    "Responses items": ("qwen3", {"instructions": "Be exact.", "input": ITEMS, "tools": [TOOL]}, "", TRACE),
    "Responses items as the output": ("qwen3", {"input": ASKED, "output": ITEMS[1:], "tools": [TOOL]}, "", TRACE),
    "a request's items are context": (
        "qwen3",
        {"input": ITEMS[:-1], "output": ITEMS[-1:], "tools": [TOOL]},
        "",
        [TRACE[0].replace("⟦", "", 1).replace("⟧", "", 1)],
    ),
}


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    @cache
    def folder_and_tokenizer(template):
        folder, (tokenizer, stops) = tmp_path_factory.mktemp("model"), published(template)
        for part in (tiny_config(vocab_size=400), GenerationConfig(eos_token_id=stops), tokenizer):
            part.save_pretrained(folder)
        return folder, tokenizer

    return folder_and_tokenizer


@pytest.fixture
def dump(model_with, tmp_path):
    def dump(template, records, flags="", suffix=""):
        folder, tokenizer = model_with(template)
        rows, out = write_jsonl(tmp_path / "rows.jsonl", records), tmp_path / "out.jsonl"
        command = f"data --model {folder} --dataset {rows}{suffix} --dump {out} --max_length 4096 {flags}"
        if main(command.split()):
            return None
        return [marked(json.loads(line), tokenizer) for line in out.read_text().splitlines()]

    return dump


def marked(row, tokenizer):
    row = row.get("chosen", row)
    runs = itertools.groupby(zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[1] != -100)
    return "".join(
        ("⟦{}⟧" if is_trained else "{}").format(tokenizer.decode([x for x, _ in run])) for is_trained, run in runs
    )


@pytest.mark.parametrize("case", CASES)
def test_the_right_tokens_are_trained(dump, case):
    template, record, flags, wanted = CASES[case]
    for row, part in zip(dump(template, [record], flags), wanted, strict=True):
        assert part in row
        assert row.count("⟦") == part.count("⟦")


@pytest.mark.parametrize(
    ("template", "record", "shown"),
    [
        ("gptoss", agent(json.dumps(CALL)), "// Reads.\ntype read_page"),
        ("gemma4", agent(json.dumps(CALL)), "declaration:read_page{description:"),
        ("qwen2_5", CASES["functions"][1], json.dumps({"type": "function", "function": TOOL})),
    ],
)
def test_a_bare_tool_schema_reaches_the_prompt(dump, template, record, shown):
    assert shown in dump(template, [record])[0].partition("⟦")[0]


def test_a_system_file_gives_its_text(dump, tmp_path, capsys):
    (tmp_path / "system.txt").write_text("Be exact.\r\nBe brief.\r\n", "utf-8-sig", newline="")
    (row,) = dump("qwen2_5", [chat(ASKED, REPLY)], f"--system {tmp_path}/system.txt")
    assert row.startswith(f"<|im_start|>system\nBe exact.\nBe brief.{END}")
    assert not dump("qwen2_5", [chat(ASKED, REPLY)], f"--system {tmp_path}/absent.txt")
    assert "absent.txt" in capsys.readouterr().err


def test_notes_and_refusals(dump, capsys):
    def said():
        return " ".join("".join(capsys.readouterr()).split())

    assert len(dump("qwen3", [chat(ASKED, REPLY)], suffix="#3")) == 3
    notes = said()
    assert "rows repeat to make 3" in notes and "--loss_scale ignore_empty_think masks it" in notes
    assert not dump("qwen3", [chat(ASKED, REPLY) | {"label": True}, chat(ASKED, "4.") | {"label": False}])
    assert "line 2 has `label` (false), so it is preference data" in said()


@pytest.mark.parametrize("flags", ["", "--use_chat_template false", "--rlhf_type dpo"])
@pytest.mark.parametrize(
    ("prompt", "reply"),
    [(RENDERED, f"{REPLY}{END}\n"), (RENDERED, REPLY), (RENDERED.removesuffix(OPENS), OPENS + REPLY)],
)
def test_a_prompt_in_the_templates_form_is_not_wrapped_again(dump, prompt, reply, flags):
    replies = {"chosen": reply, "rejected": reply.replace("40", "4")} if "dpo" in flags else {"completion": reply}
    (row,) = dump("qwen2_5", [{"prompt": prompt} | replies], flags)
    assert row.removeprefix("<s>") == f"{RENDERED}⟦{REPLY}{END}⟧"


@pytest.mark.parametrize(
    ("record", "flags", "said", "remedy"),
    [
        (QA | {"hits": [{"text": "It opened in 1871."}]}, "", "has text in `hits`", '--columns {"hits":"_"}'),
        (QA | {"why": "The deed gives the size."}, "", "has text in `why`", "--ignore_unused_text true"),
        (
            {"text": DEED, "meta": {"note": "这块地的面积是四十英亩。"}},
            "",
            "text in `meta`",
            '--columns {"meta.note":"_"}',
        ),
        (
            {"question": ASKED, "answers": [{"text": REPLY, "why": "The deed says so."}]},
            "",
            "has text in `answers.why`",
            '--columns {"answers.why":"_"}',
        ),
        (replying(content=REPLY, plan="I will read it."), "", "`plan` of message 2", '--columns {"messages.plan":"_"}'),
        (
            {"document": DEED, "questions": [{"frage": "Wer", "antwort": "Ada"}]},
            "",
            "Their keys are frage, antwort",
            '--columns {"frage":"question","antwort":"answer"}',
        ),
        ({"context": DEED, "Field": "Size", "answer": REPLY}, "", "and no question", '--columns {"Field":"question"}'),
        (OPTIONS | {"answer": 2}, "", "answer_from_1", '--columns {"answer":"answer_from_1"}'),
        (OPTIONS | {"answer": 1}, "--strict false", "answer_from_1", '--columns {"answer":"answer_from_0"}'),
        ({"prompt": "[INST] Hi [/INST]", "completion": "Hello"}, "", "another model's", "--use_chat_template false"),
        (
            {"ask": {"text": ASKED}, "good": "a", "bad": "b"},
            "--rlhf_type dpo",
            "Its keys are ask, good, bad",
            '--columns {"ask.text":"prompt","good":"chosen","bad":"rejected"}',
        ),
    ],
)
def test_text_is_never_left_out_unasked_and_the_remedy_works(dump, capsys, record, flags, said, remedy):
    assert not dump("qwen2_5", [record], flags)
    assert said in capsys.readouterr().err
    assert dump("qwen2_5", [record], f"{flags} {remedy}")


def test_a_request_with_a_preferred_output_is_a_pair(dump):
    record = {
        "input": {"messages": [USER]},
        "preferred_output": [ANSWER],
        "non_preferred_output": [ANSWER | {"content": "4."}],
    }
    assert dump("qwen2_5", [record], "--rlhf_type dpo")[0].endswith(f"{ASKED}{END}\n{OPENS}⟦{REPLY}{END}⟧\n")


def test_an_object_of_records_by_id(load):
    assert len(load(json.dumps({"p-1": QA, "p-2": QA}, indent=1).encode(), file="a.json").train) == 2


@pytest.mark.parametrize(("template", "start"), [("gemma4", "<s>"), ("qwen2_5", "")])
def test_plain_text_begins_as_the_models_template_does(load, template, start):
    tokenizer, _ = published(template)
    tokenizer.backend_tokenizer.post_processor = None
    rows = load([{"text": DEED}], tokenizer, use_chat_template=False, loss_scale="all").train
    assert decoded(rows[0], tokenizer) == start + DEED + tokenizer.eos_token


def test_each_piece_of_a_split_text_begins_with_bos(load):
    rows = load([{"text": DEED}], max_length=12, truncation_strategy="split").train
    assert [(row.ids[0], len(row)) for row in rows] == [(0, 12), (0, 12), (0, 7)]
    assert "".join(decoded(row)[3:] for row in rows) == DEED + END
