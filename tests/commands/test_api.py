"""Every command as a function of `longspan`."""

import json
import os
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers.utils import logging

import longspan
from longspan import Refused
from longspan.commands.cli import main
from longspan.utils.terminal import Bar
from tests.commands.test_infer import GREEDY, adapted, read_lines, stock_reply
from tests.helpers import chat, write_jsonl

ROWS = [chat("How long?", "Ten days."), chat("Who pays?", "Buyer.")]
REFUSING = """
import inspect, sys, longspan
had_torch = "torch" in sys.modules  # the simulated GPU starts with it
assert all(inspect.isfunction(getattr(longspan, name)) for name in ("plan", "data", "verify", "infer"))
for command, flags in eval(sys.argv[1]):
    try:
        getattr(longspan, command)(**{"model": "m"} | flags)
    except longspan.Refused as error:
        print(error)
assert ("torch" in sys.modules) == had_torch
"""


def test_flags_files_and_formats_are_refused_before_torch_is_imported(tmp_path):
    for name in ("rows.xlsx", "rows.numbers", "lease.pptx"):
        (tmp_path / name).write_text("x")
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    cases = [
        *((name, {"dataset": "rows.numbers"}, "Save it as .xlsx") for name in ("sft", "pt", "rlhf", "plan", "data")),
        ("sft", {"dataset": "rows.jsonl", "val_dataset": "gone.jsonl"}, "gone.jsonl does not exist"),
        ("sft", {"dataset": "rows.jsonl", "tuner_type": "full", "quant_bits": 4}, "--quant_bits"),
        ("sft", {"dataset": "rows.jsonl", "adapters": "nowhere"}, "nowhere"),
        ("evaluate", {"val_dataset": "rows.xlsx"}, "is damaged"),
        ("infer", {"file": "lease.pptx"}, "is not a document"),
        ("verify", {"lenght": 9}, "--length"),
        ("export", {"merge_lora": "perhaps"}, "--merge_lora"),
    ]
    command = [sys.executable, "-c", REFUSING, repr([case[:2] for case in cases])]
    said = subprocess.run(command, check=True, cwd=tmp_path, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    assert [line for line, (*_, wanted) in zip(said, cases, strict=True) if wanted not in line] == []


def process_state():
    return {
        "environment": dict(os.environ),
        "folder": Path.cwd(),
        "signals": [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)],
        "streams": (sys.stdout, sys.stderr),
        "warnings": (warnings.showwarning, list(warnings.filters)),
        "transformers": (logging.get_verbosity(), logging.is_progress_bar_enabled()),
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()),
        "random": torch.get_rng_state().tolist(),
        "threads": [x for x in threading.enumerate() if not x.daemon],
    }


@pytest.mark.parametrize(
    "name", [pytest.param("plan", marks=pytest.mark.exhaustive), "data", "verify", "infer", "evaluate", "export"]
)
@pytest.mark.slow
def test_a_call_returns_its_result_twice_and_leaves_the_process_as_it_was(model_folder, train, tmp_path, name):
    rows, checkpoint = Dataset.from_list(ROWS), train()
    shared = {"dataset": rows, "dataset_cache_dir": tmp_path / "cache", "torch_dtype": "float32"}

    def call(path):
        if name == "infer":
            longspan.infer(adapters=checkpoint, result_path=path, **shared | GREEDY)
            return [line["response"] for line in read_lines(path)]
        if name == "export":
            assert longspan.export(adapters=checkpoint, output_dir=path, **shared) == path
            return (path / "model.safetensors").read_bytes()
        own = {"plan": {"device_memory": "8GiB"}, "verify": {"length": 16}}.get(name, {})
        own |= {"adapters": checkpoint, "output_dir": f"{path}-plots"} if name == "evaluate" else {}
        result = getattr(longspan, name)(model=model_folder, json=path, **shared | own)
        assert json.loads(json.dumps(result)) == json.loads(path.read_text())
        return result[{"plan": "max_length", "data": "tokens_trained", "verify": "loss", "evaluate": "loss"}[name]]

    first = call(tmp_path / "first")  # the first call's imports may add warning filters
    torch.manual_seed(7)
    before = process_state()
    assert call(tmp_path / "second") == first
    assert [key for key, value in process_state().items() if value != before[key]] == []
    if name == "infer":
        stock = adapted(model_folder, checkpoint)
        assert first == [stock_reply(stock, "How long?"), stock_reply(stock, "Who pays?")]


def test_a_refusal_is_an_exception():
    with pytest.raises(Refused, match="needs a user and a password"):
        longspan.web_ui(login="me")
    with pytest.raises(Refused, match="No model was named"):
        longspan.plan()


def test_eval_names_each_model_and_its_progress_is_no_score(model_folder, train, tmp_path, capsys, monkeypatch):
    checkpoint, rows = train(), write_jsonl(tmp_path / "rows.jsonl", ROWS)
    monkeypatch.setattr(Bar, "__init__", lambda self, *x, start=Bar.__init__: start(self, *x[:4], interval=-1))
    flags = f"--val_dataset {rows} --compare base --max_new_tokens 2 --output_dir {tmp_path}/out"
    capsys.readouterr()
    assert main(["eval", "--adapters", str(checkpoint), *flags.split()]) == 0
    said = [line for line in capsys.readouterr().err.splitlines() if "%" in line or line.startswith("Measuring")]
    progress = ["measuring the loss (0% done)", *(f"answering the questions ({x}% done)" for x in (0, 50))]
    assert all(line.endswith("% done)") for line in said if "%" in line)
    wanted = [f"Measuring {checkpoint}", *progress, f"Measuring {model_folder} (base model)", *progress]
    assert [line for line in said if line in wanted] == wanted


@pytest.mark.exhaustive
def test_a_type_checker_knows_the_results(tmp_path):
    (path := tmp_path / "use.py").write_text(
        "import longspan\nimport longspan.commands.plan\nfrom longspan import infer\n"
        "from longspan.scores.text import f1\n"
        "a: int = longspan.plan(model='a')\nb: int = infer(model='a')\nc: int = longspan.load('a').ask('b').response\n"
        "d: float = f1('a', ['b'])\ne = longspan.data(model='a')['longest'], longspan.verify(model='a')['matches']\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports", "silent", "--cache-dir", tmp_path / "cache", path]
    said = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2]).stdout
    errors = [line for line in said.splitlines() if ": error: " in line]
    assert [(line.split(":")[1], line.endswith("[assignment]")) for line in errors] == [(x, True) for x in "567"]


def test_each_command_says_which_checkpoint_of_a_run_it_takes(train, tmp_path, capsys):
    checkpoint, rows = train(), write_jsonl(tmp_path / "rows.jsonl", ROWS)
    calls = [
        lambda run: longspan.load(adapters=run).close(),
        lambda run: longspan.infer(adapters=run, prompt="Hi", max_new_tokens=1),
        lambda run: longspan.evaluate(adapters=run, val_dataset=rows, output_dir=tmp_path / "scores"),
        lambda run: longspan.export(adapters=run, output_dir=tmp_path / "merged"),
    ]
    for call in calls:
        capsys.readouterr()
        call(checkpoint.parent)
        assert "".join(capsys.readouterr()).count(f"note: Using {checkpoint}") == 1


def test_a_resumed_run_reads_its_files_by_the_options_in_its_checkpoint(options, tmp_path):
    (code := tmp_path / "code").mkdir()
    for name in ("a.py", "b.py", "README.md"):
        (code / name).write_text(f"# {name}")
    first = longspan.pt(**options | {"dataset": code, "join_files": True, "max_steps": 1})
    assert longspan.pt(resume_from_checkpoint=first.checkpoint, dataset=code, max_steps=2).checkpoint.name[-1] == "2"


@pytest.mark.parametrize("command", ["sft", "plan", "data"])
def test_notes_that_wait_for_a_report_are_printed_if_the_command_is_refused(options, capsys, command):
    write_jsonl(options["dataset"], [{"question": "Who pays?"}])
    with pytest.raises(Refused):
        getattr(longspan, command)(**options, galore_rank=2)
    assert "".join(capsys.readouterr()).count("note: --galore_rank has no effect") == 1
