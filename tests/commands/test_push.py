"""`export --push_to_hub`, through the real client and a hub on loopback."""

import json
import re
import shlex
import shutil
import traceback

import pytest
from huggingface_hub import ModelCard
from peft import PeftModel

import longspan
from longspan import Failed, Refused
from longspan.commands.cli import main
from tests.commands.test_export import assert_same
from tests.commands.test_infer import GREEDY, adapted
from tests.dataset.mock_hub import mock_hubs
from tests.helpers import stock_model

TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "README.md"}
MODEL = {"config.json", "generation_config.json", "model.safetensors", *TOKENIZER}
ADAPTER = {"adapter_config.json", "adapter_model.safetensors", "args.json", *TOKENIZER}


@pytest.fixture
def hub(tmp_path):
    with mock_hubs(tmp_path / "cache") as hubs:
        yield hubs


def push(hub, **flags):
    return longspan.export(**{"push_to_hub": True, "hub_model_id": "me/tuned", "hub_token": hub.token} | flags)


def assert_no_leak(hub, name, *secrets):
    assert not [(file, x) for file, content in hub.files(name).items() for x in secrets if str(x).encode() in content]


def test_a_merged_model_is_pushed_and_loads_from_the_hub(hub, model_folder, train, tmp_path, capsys):
    flags = f"--push_to_hub true --hub_model_id tuned --hub_private_repo true --hub_token {hub.token}"
    words = ["--adapters", str(train().parent), "--output_dir", str(tmp_path / "out"), "--commit_message", "Try one"]
    assert main(["export", *words, *flags.split()]) == 0
    said = "".join(capsys.readouterr())
    assert "/me/tuned/commit/" in said and hub.token not in said
    assert (hub.files("me/tuned").keys(), hub.private, hub.messages) == (MODEL, {"me/tuned"}, ["Try one"])
    assert_no_leak(hub, "me/tuned", tmp_path.parent, hub.token)
    assert_same(stock_model("me/tuned"), adapted(model_folder, train()), stock_model(model_folder))


def test_an_adapter_is_pushed_without_its_optimizer_or_paths(hub, model_folder, train, tmp_path, monkeypatch):
    hub.push("one/base", {path.name: path.read_bytes() for path in model_folder.iterdir()})
    monkeypatch.setenv("HF_TOKEN", hub.token)
    checkpoint = train(model="one/base", system="The code is 4711.", rope_scaling="linear", max_model_len=2048)
    (checkpoint / ".env").write_text("KEY=4711")
    assert push(hub, adapters=checkpoint, merge_lora=False, hub_token=None) == checkpoint
    assert (hub.files("me/tuned").keys(), hub.private, hub.messages) == (ADAPTER, {"me/tuned"}, ["update files"])
    assert_no_leak(hub, "me/tuned", tmp_path.parent, "KEY=4711")
    assert ModelCard(hub.files("me/tuned")["README.md"].decode()).data.base_model == "one/base"
    for name, content in hub.files("me/tuned").items():
        (tmp_path / name).write_bytes(content)
    with longspan.load(adapters=tmp_path, **GREEDY) as model:
        found = model.limit, model.ask("How long?").response
    assert found == (2048, longspan.infer(adapters=checkpoint, prompt="How long?", **GREEDY)["response"])


def test_a_stock_adapter_loses_its_blank_card_and_its_path_and_an_edited_card_stays(
    hub, model_folder, train, tmp_path, capsys
):
    adapted(model_folder, train()).save_pretrained(folder := tmp_path / "adapter")
    (folder / "optimizer.pt").write_bytes(b"state")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    push(hub, adapters=folder, merge_lora=False)
    assert "base model is a local folder" in capsys.readouterr().out
    assert hub.files("me/tuned").keys() == {"README.md", "adapter_config.json", "adapter_model.safetensors"}
    assert_no_leak(hub, "me/tuned", tmp_path.parent, "More Information Needed")
    assert before == {path: path.read_bytes() for path in folder.iterdir()}
    found = PeftModel.from_pretrained(stock_model(model_folder), "me/tuned").cpu()
    assert_same(found, adapted(model_folder, train()), stock_model(model_folder))
    (folder / "README.md").write_text("# Mine")
    push(hub, adapters=folder, merge_lora=False)
    assert hub.files("me/tuned")["README.md"] == b"# Mine"


@pytest.mark.parametrize("step", ["/lfs/", "/commit/"])
def test_a_failed_push_keeps_the_export_and_names_the_command_that_pushes_it(hub, train, tmp_path, step):
    hub.push("me/tuned", old := {"model-00001-of-00002.safetensors": b"old", "notes/model.safetensors": b"mine"})
    hub.failing = step
    with pytest.raises(Failed, match="Nothing is lost") as failure:
        push(hub, adapters=train(tuner_type="full", learning_rate=1e-3), output_dir=tmp_path / "my model")
    assert hub.token not in "".join(traceback.format_exception(failure.value)) and hub.files("me/tuned") == old
    assert {path.name for path in (tmp_path / "my model").iterdir()} == MODEL
    hub.failing = None
    command = re.search("`longspan (.*)`", str(failure.value))[1]
    assert main(shlex.split(command.replace("TOKEN", hub.token))) == 0
    local = {path.name: path.read_bytes() for path in (tmp_path / "my model").iterdir()}
    assert hub.files("me/tuned") == local | {"notes/model.safetensors": b"mine"}


@pytest.mark.parametrize(
    ("flags", "message", "asks"),
    [
        ({"hub_model_id": None}, "Add --hub_model_id", False),
        ({"hub_model_id": "a/b/c"}, "not a repository's name", False),
        ({"hub_token": None}, "hf auth login", False),
        ({"hub_token": "hf_secret\n"}, "not valid in a token", False),
        ({"hub_token": ["hf_secret", "x"]}, "not valid in a token", False),
        ({"use_hf": False}, "modelscope upload", False),
        ({"commit_message": ""}, "--commit_message cannot be", False),
        ({"merge_lora": False}, "as it is, so --output_dir cannot apply", False),
        ({"hub_token": "hf_secret"}, "Cannot open me/tuned.*Invalid credentials", True),
        ({"hub_model_id": "me/open", "hub_private_repo": True}, "exists and is public", True),
        ({"hub_model_id": "me/open"}, "holds an adapter", True),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_merging(hub, train, tmp_path, flags, message, asks):
    hub.push("me/open", {"adapter_config.json": b"{}"})
    with pytest.raises(Refused, match=message) as refusal:
        push(hub, adapters=train(), output_dir=tmp_path / "out", **flags)
    assert "hf_secret" not in str(refusal.value) and not (tmp_path / "out").exists()
    assert (bool(hub.asked), hub.messages, list(hub.commits)) == (asks, [], ["me/open"])


def test_without_push_to_hub_nothing_is_pushed_and_the_next_call_is_shown_the_way(hub, train, tmp_path, capsys):
    checkpoint = shutil.copytree(train(), tmp_path / "checkpoint-3")
    folder = push(hub, adapters=checkpoint, push_to_hub=False)
    assert "--hub_model_id has no effect without --push_to_hub" in capsys.readouterr().out and not hub.asked
    with pytest.raises(Refused, match="To push that, give it as --model"):
        push(hub, adapters=checkpoint)
    (path := folder / "config.json").write_text(json.dumps(json.loads(path.read_text()) | {"_name_or_path": "/me/x"}))
    assert push(hub, adapters=folder) == folder and hub.files("me/tuned").keys() == MODEL
    assert_no_leak(hub, "me/tuned", "/me/x")


def test_nothing_becomes_public_by_default(hub, train, tmp_path):
    push(hub, adapters=train(), merge_lora=False)
    push(hub, adapters=train(), merge_lora=False, hub_model_id="me/open", hub_private_repo=False)
    assert hub.private == {"me/tuned"}
    push(hub, adapters=train(), merge_lora=False, hub_model_id="me/open")
    secret = {"adapters": train(system="The code is 4711."), "merge_lora": False, "hub_model_id": "me/open"}
    with pytest.raises(Refused, match=r"me/open is public.*system prompt.*--hub_private_repo false"):
        push(hub, **secret)
    assert_no_leak(hub, "me/open", "4711")
    push(hub, **secret, hub_private_repo=False)
    assert b"4711" in hub.files("me/open")["chat_template.jinja"]
