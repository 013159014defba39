"""The events that a run writes to --events_file."""

import json
import signal
from unittest import mock

import pytest

import longspan
from longspan import Refused
from longspan.runs.events import EventLog
from tests.helpers import read_log
from tests.ranks import on_ranks


@pytest.fixture
def options(options, tmp_path):
    return options | {"events_file": tmp_path / "events.jsonl", "max_steps": 2}


def read_events(options):
    """Read the events, leaving out `progress` events, whose number depends on timing."""
    events = map(json.loads, options["events_file"].read_text().splitlines())
    return [event for event in events if event["event"] != "progress"]


def train(options):
    return longspan.sft(**options)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_a_run_tells_each_event_once(options, ranks):
    result = train(options) if ranks == 1 else on_ranks(ranks, train, options)[0]
    events = [x for x in read_events(options) if x["event"] != "notice"]  # an import may warn, the first time only
    assert [x["event"] for x in events] == ["started", "planned", "claimed", "logged", "logged", "saved", "finished"]
    assert [events[1][key] for key in ("output_dir", "step", "total_steps")] == [str(result.output_dir), 0, 2]
    assert [x["values"] for x in events[3:5]] == read_log(result.output_dir)
    assert events[5]["checkpoint"] == events[6]["checkpoint"] == str(result.checkpoint)
    assert '"progress"' in options["events_file"].read_text()
    assert "events_file" not in (result.checkpoint / "args.json").read_text()


def test_a_stop_and_a_refusal_are_the_last_events(options):
    def stop_after_the_first_step(_, record):
        if record["global_step"] == 1:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(EventLog, "logged", stop_after_the_first_step), pytest.raises(KeyboardInterrupt):
        train(options | {"max_steps": 9, "logging_steps": 9})
    assert read_events(options)[-1]["event"] == "stopped"
    with pytest.raises(Refused) as refusal:
        train(options | {"dataset": "absent.jsonl"})
    assert [read_events(options)[-1][key] for key in ("event", "message")] == ["failed", str(refusal.value)]


def test_a_file_that_cannot_be_written_is_refused_at_first_and_ends_no_run_later(options, tmp_path, capsys):
    with pytest.raises(Refused, match=r"Cannot write to .*another --events_file"):
        train(options | {"events_file": tmp_path / "absent/events.jsonl"})
    assert not options["output_dir"].exists()

    def spoil(*_):
        options["events_file"].unlink()
        options["events_file"].mkdir()

    with mock.patch.object(EventLog, "planned", spoil), pytest.warns(UserWarning, match="Training goes on"):
        assert train(options).checkpoint.name == "checkpoint-2"
    assert capsys.readouterr().out.count("Could not write to --events_file") == 1
