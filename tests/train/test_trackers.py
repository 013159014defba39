"""wandb, SwanLab and MLflow, through their real clients and without a network."""

import io
import sqlite3
import sys
from contextlib import closing
from unittest import mock

import pytest

import longspan
from longspan.commands.cli import main
from longspan.train.reporting import clients, trackers
from tests.helpers import flags, read_log

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {
        "HOME": tmp_path,
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "SWANLAB_MODE": "offline",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)


def wandb_records(path):
    """Read the records in wandb's offline files, using SwanLab's reader for them."""
    from swanlab.converter.wb.wbdatastore import WBDataStoreReader
    from wandb.proto.wandb_internal_pb2 import Record

    with WBDataStoreReader() as reader:
        reader.open(path)
        return [Record.FromString(data) for data in iter(reader.scan, None)]


def in_wandb(folder):
    runs, losses = set(), []
    for record in (x for path in sorted(folder.glob("trackers/wandb/offline-*/*.wandb")) for x in wandb_records(path)):
        if record.HasField("run"):
            runs.add((record.run.run_id, record.run.display_name, record.run.project))
        values = {(item.key or item.nested_key[0]): item.value_json for item in record.history.item}
        if "train/loss" in values:
            losses.append((int(values["train/global_step"]), float(values["train/loss"])))
    return runs, losses


def in_swanlab(folder):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    runs, losses = set(), []
    for path in sorted(folder.glob("trackers/swanlog/*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(str(path))
        for record in map(Record.FromString, reader):
            if record.HasField("start"):
                runs.add((record.start.id, record.start.name, record.start.project))
            if record.scalar.key == "train/loss":
                losses.append((record.scalar.step, record.scalar.value.number))
        reader.close()
    return runs, losses


def in_mlflow(folder):
    with closing(sqlite3.connect(folder.parent / "mlflow.db")) as store:
        runs = store.execute("select run_uuid, r.name, e.name from runs r join experiments e using (experiment_id)")
        losses = store.execute("select step, value from metrics where key = 'train/loss' order by step")
        assert store.execute("select status from runs").fetchall() == [("FINISHED",)]
        assert ("0.01",) in store.execute("select value from params where key = 'learning_rate'")
        return set(runs), list(losses)


@pytest.mark.exhaustive
def test_a_resumed_run_continues_its_run_in_each_tracker(options, capsys):
    names = ["--report_to", "wandb", "swanlab", "mlflow", "--run_name", "first", "--project", "leases"]
    assert main([*flags(options | {"max_steps": 2}), *names]) == 0
    assert (
        main(["sft", "--resume_from_checkpoint", str(options["output_dir"] / "checkpoint-2"), "--max_steps", "4"]) == 0
    )
    assert "failed" not in capsys.readouterr().out
    logged = [(line["global_step"], line["loss"]) for line in read_log(options["output_dir"])]
    assert len(logged) == 4
    for read in (in_wandb, in_swanlab, in_mlflow):
        (run,), losses = read(options["output_dir"])
        assert (run[1:], losses) == (("first", "leases"), logged), read.__name__


def test_no_tracker_gets_the_system_prompt_or_a_path(options, tmp_path):
    options |= {"system": "The code is 4711.", "max_steps": 1, "report_to": ["wandb", "swanlab", "mlflow"]}
    run = longspan.sft(**options).output_dir
    (wandb,) = run.glob("trackers/wandb/offline-*/*.wandb")
    (swanlab,) = run.glob("trackers/swanlog/run-*")
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        mlflow = [list(store.execute(f"select * from {table}")) for table in ("params", "tags")]
    sent = [str(wandb_records(wandb)), "".join(x.read_text() for x in swanlab.glob("files/*")), str(mlflow)]
    for text in sent:
        assert "train.jsonl" in text
        assert [each for each in ("code is 4711", str(tmp_path.parent), sys.prefix) if each in text] == []


def test_a_client_whose_run_is_killed_reports_a_failure(monkeypatch):
    client = mock.Mock(place="here")
    monkeypatch.setitem(clients._CLIENTS, "wandb", lambda _: client)
    lines = [dict.fromkeys(clients.Run._fields), {"step": 1, "values": {"train/loss": 2.0}}]
    clients.serve("wandb", iter(lines), io.StringIO())
    assert client.method_calls == [mock.call.log(1, {"train/loss": 2.0}), mock.call.finish("failed")]


FAULTS = {
    "raises": ("def init(**_): raise ConnectionError('No route.')", "wandb failed: No route."),
    "asks for a key": ("def init(**_): input('Key: ')", "wandb failed: EOF"),
    "crashes": ("import os; os._exit(9)", "ended with status 9"),
    "hangs": ("import threading; threading.Event().wait()", "had not sent everything"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_tracker_that_fails_stops_no_run(options, tmp_path, monkeypatch, capsys, fault):
    source, said = FAULTS[fault]
    (tmp_path / "wandb.py").write_text(f"Settings = dict\n{source}")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    if fault == "hangs":
        monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 0.1)
    assert main(flags(options | {"report_to": "wandb", "max_steps": 2})) == 0
    assert said in capsys.readouterr().out
    assert (options["output_dir"] / "checkpoint-2").exists()


def test_a_client_that_is_not_installed_is_refused_before_the_run(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "swanlab", None)
    with pytest.raises(longspan.Refused, match=r"pip install 'longspan\[swanlab\]'"):
        longspan.sft(**options | {"report_to": "swanlab"})
    assert not options["output_dir"].exists()
