"""Data layouts that are easy to train wrongly, run through `longspan data`. ⟦ ⟧ marks what is trained."""

import itertools
import json
from functools import cache

import pytest
from transformers import GenerationConfig

from longspan.commands.cli import main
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
