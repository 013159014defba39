"""Data and models by name, through the real clients and a mock of each hub."""

import json
import shutil
import socket

import pytest
from huggingface_hub import snapshot_download

import longspan
from longspan import Refused
from longspan.commands.cli import main
from longspan.models.source import find_model
from longspan.options.schema import SftOptions
from tests.dataset.helpers import decoded
from tests.dataset.mock_hub import mock_hubs
from tests.helpers import flags, read_log, tiny_model

CARD = b"---\nlicense: mit\n---\nLeases."
CONFIGS = b"""---
configs:
- {config_name: leases, data_files: [{split: train, path: "a/*"}]}
- {config_name: manuals, data_files: [{split: train, path: "b/*"}]}
---
"""


@pytest.fixture
def hubs(tmp_path):
    with mock_hubs(tmp_path / "caches") as hubs:
        yield hubs


def line(text):
    return json.dumps({"text": text}).encode()


def texts(rows):
    return [decoded(row).removeprefix("<s>").removesuffix("<|im_end|>") for row in rows]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("one/set", {"README.md": CARD, "train.jsonl": line("right"), "test.jsonl": line("wrong")}),
        ("one/set", {"leases.jsonl": line("right")}),
        ("one/set", {"README.md": CARD, "data/train-00000-of-00001.jsonl": line("right"), "notes.json": b"{}"}),
        ("one/set", {"rows.jsonl": line("right"), "dataset_infos.json": b'{"default": {"features": {}}}'}),
        ("one/set:manuals", {"README.md": CONFIGS, "a/x.jsonl": line("wrong"), "b/x.jsonl": line("right")}),
    ],
)
@pytest.mark.parametrize("use_hf", [True, False])
def test_a_data_set_loads_online_and_then_offline(load, hubs, name, files, use_hf):
    hubs.push("one/set", files) if use_hf else hubs.modelscope.update({"one/set": files})
    assert texts(load(None, dataset=name, use_hf=use_hf).train) == ["right"]
    assert hubs.asked_modelscope != use_hf
    hubs.go_offline()
    assert texts(load(None, dataset=name, use_hf=use_hf).train) == ["right"]
    assert not hubs.asked


def test_only_the_split_is_fetched_and_offline_another_is_refused(load, hubs):
    hubs.push("one/set", {"train.jsonl": line("a"), "test.jsonl": line("b")})
    load(None, dataset="one/set")
    assert not any("test.jsonl" in path for path in hubs.asked)
    hubs.go_offline()
    with pytest.raises(Refused, match=r"not in the Hugging Face cache.*on a machine with a network"):
        load(None, dataset="one/set", val_dataset="one/set")


def test_a_new_commit_is_read_and_a_passing_error_gives_the_cached_one(load, hubs):
    for text in ("old", "new"):
        hubs.push("one/set", {"train.jsonl": line(text)})
        assert texts(load(None, dataset="one/set").train) == [text]
    hubs.errors["one/set"] = 503, ""
    data = load(None, dataset="one/set")
    assert (texts(data.train), "its cached version is read" in data.notices[0]) == (["new"], True)


def test_so_does_an_error_of_modelscope(load, hubs):
    hubs.modelscope["one/set"] = {"train.jsonl": line("a")}
    load(None, dataset="one/set", use_hf=False)
    hubs.modelscope.clear()
    data = load(None, dataset="one/set", use_hf=False)
    assert (texts(data.train), "its cached version is read" in data.notices[0]) == (["a"], True)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ((403, "GatedRepo"), "is gated"),
        ((403, ""), "Check the name"),
        ((503, ""), "answered 503"),
        ((429, ""), "answered 429"),
    ],
)
def test_a_name_that_the_hub_may_have_is_not_taken_from_modelscope(load, hubs, model_folder, error, message):
    hubs.errors["one/name"], hubs.modelscope["one/name"] = error, files_of(model_folder) | {"train.jsonl": line("a")}
    with pytest.raises(Refused, match=message):
        load(None, dataset="one/name")
    with pytest.raises(Refused, match=message):
        find_model(SftOptions(model="one/name"))
    assert not hubs.asked_modelscope


@pytest.mark.parametrize("why", ["has no such name", "cannot be reached"])
def test_modelscope_is_asked_only_on_request(load, hubs, model_folder, why):
    hubs.modelscope |= {"one/set": {"train.jsonl": line("a")}, "one/model": files_of(model_folder)}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if why == "cannot be reached":
            hubs.move_hugging_face(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(Refused, match=f"{why}.*add --use_hf false"):
            load(None, dataset="one/set")
        with pytest.raises(Refused, match=f"{why}.*add --use_hf false"):
            find_model(SftOptions(model="one/model", trust_remote_code=True))
        assert not hubs.asked_modelscope
        assert texts(load(None, dataset="one/set", use_hf=False).train) == ["a"]
        assert find_model(SftOptions(model="one/model", use_hf=False)).tokenizer


def test_a_part_of_a_data_set_in_the_cache_is_not_taken_for_all_of_it(load, hubs):
    hubs.push("one/set", {f"data/train-0000{x}-of-00002.jsonl": line(str(x)) for x in range(2)})
    folder = snapshot_download("one/set", repo_type="dataset", allow_patterns="data/train-00000*")
    hubs.go_offline()
    with pytest.raises(Refused, match="with a network"):
        load(None, dataset="one/set")
    assert texts(load(None, dataset=folder).train) == ["0"]


def test_a_name_that_no_hub_has(hubs, monkeypatch):
    with pytest.raises(Refused, match=r"one/absent is not a local.*ModelScope did not serve it"):
        find_model(SftOptions(model="one/absent", use_hf=False))
    monkeypatch.setattr("longspan.utils.hubs.find_spec", lambda _: None)
    with pytest.raises(Refused, match=r"longspan\[modelscope\]"):
        find_model(SftOptions(model="one/absent", use_hf=False))


def test_looking_at_data_fetches_no_weights_from_modelscope(hubs, options, tmp_path):
    hubs.modelscope["one/model"] = files_of(options["model"])
    assert main(["data", *flags(options | {"model": "one/model", "use_hf": False})[1:]]) == 0
    assert any(tmp_path.glob("caches/**/config.json")) and not any(tmp_path.glob("caches/**/*.safetensors"))


@pytest.mark.slow
def test_a_run_keeps_its_commit_when_the_branch_moves_and_resumes_offline(hubs, options, tmp_path):
    other = shutil.copytree(options["model"], tmp_path / "other")
    tiny_model("llama", vocab_size=260, tie_word_embeddings=True).save_pretrained(other)
    hubs.push("one/model", files_of(other))
    commit = hubs.push("one/model", files_of(options["model"]), branch="second")
    hubs.push("one/set", {"train.jsonl": options["dataset"].read_bytes()})
    longspan.sft(**options | {"output_dir": tmp_path / "local"})

    options |= {"model": "one/model", "dataset": "one/set", "model_revision": "second", "save_steps": 1}
    with pytest.raises(Refused, match="no such revision"):
        longspan.sft(**options | {"model_revision": "third"})
    run = longspan.sft(**options).output_dir
    assert json.loads((run / "checkpoint-4/args.json").read_text())["model_revision"] == commit
    assert json.loads((run / "checkpoint-4/adapter_config.json").read_text())["revision"] == commit
    hubs.push("one/model", files_of(other), branch="second")
    for step in (3, 2):
        for later in range(step + 1, 5):
            shutil.rmtree(run / f"checkpoint-{later}")
        longspan.sft(**options, resume_from_checkpoint=run / f"checkpoint-{step}")
        assert [x["loss"] for x in read_log(run)] == [x["loss"] for x in read_log(tmp_path / "local")]
        assert step == 3 or not hubs.asked
        hubs.go_offline()
    assert main(["infer", "--adapters", str(run / "checkpoint-4"), "--prompt", "a", "--max_new_tokens", "1"]) == 0


def test_no_shard_is_left_out_when_the_hub_cuts_a_summary_short(load, hubs):
    hubs.push("one/set", {f"data/train-0000{x}-of-00003.jsonl": line(f"shard {x}") for x in range(3)})
    hubs.most_siblings = 2
    assert texts(load(None, dataset="one/set", use_hf=True).train) == ["shard 0", "shard 1", "shard 2"]
