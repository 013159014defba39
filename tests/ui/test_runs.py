"""Runs and other commands as the page keeps track of them, and how they are drawn."""

import json
import os
import re
from contextlib import closing

import psutil
import pytest

from longspan.options.schema import SftOptions
from longspan.runs.events import EventLog
from longspan.runs.names import checkpoints_in
from longspan.runs.owner import RUN_FILE, claim, run_id
from longspan.train.checkpoints.resume import find_checkpoint
from longspan.ui.charts import BLUE, Line, curve
from longspan.ui.check import describe_plan
from longspan.ui.jobs.chat import Chat, Topic
from longspan.ui.jobs.commands import KILLED, Commands, last_lines, read_so_far
from longspan.ui.jobs.old_logs import read_progress
from longspan.ui.jobs.progress import progress_of, read_records, seconds_left
from longspan.ui.jobs.resumption import find_whole
from longspan.ui.jobs.runs import Run, Runs
from longspan.ui.status import describe_run
from longspan.utils.errors import Refused
from tests.helpers import write_jsonl
from tests.ui.helpers import damage, end_runs, processes_of, recorded_run, stopped_run, until


@pytest.fixture
def runs(tmp_path):
    yield (runs := Runs(tmp_path / "runs"))
    end_runs(runs)


def test_a_second_click_starts_nothing_and_an_early_stop_is_no_failure(runs, options):
    run = runs.start(options := json.loads(json.dumps(options, default=str)))
    with pytest.raises(Refused, match="the same settings"):
        runs.start(options)
    run.stop()
    until(lambda: not run.is_alive())
    assert [each.state() for each in runs.all()] == ["stopped"]
    with pytest.raises(Refused, match="no checkpoint"):
        run.resume()


def test_a_killed_run_has_failed(runs, options):
    run = runs.start(json.loads(json.dumps(options, default=str)))
    assert run.state() == "running"
    processes_of(run)[0].kill()
    until(lambda: not run.is_alive())
    (found,) = Runs(runs.folder).all()
    assert 'role="alert"' in (drawn := describe_run(found, found.state()))
    assert "The process was killed" in drawn


@pytest.mark.parametrize(
    ("lines", "steps"),
    [
        (["step 1: read the contract", "12/25 was a Friday"], 0),
        (["step 5/40  loss 1.0"], 5),
        (["step 5/40  loss 1.0", "6.25/40 steps  10 tokens/s"], 6.25),
        (["step 5/40  loss 1.0", "Stopped after step 7. Continue"], 7),
        (["step 15/40  loss 1.0", "resuming    after step 10, from x"], 10),
    ],
)
def test_progress_of_a_run_without_events_is_read_from_its_log(lines, steps):
    assert read_progress("\n".join(["steps       40 of up to 2 rows", *lines])) == (steps, 40)


def test_files_are_read_while_they_are_written(tmp_path):
    (tmp_path / "logging.jsonl").write_text('{"global_step": 1}\n{"global_st')
    assert read_records(tmp_path) == [{"global_step": 1}]
    (tmp_path / "log").write_bytes("10%\r90%\r\n回答".encode()[:-1])
    assert last_lines(read_so_far(tmp_path / "log"), 5) == "90%\n回"
    for name in ("checkpoint-9", "checkpoint-10", "checkpoint-best"):
        (tmp_path / name).mkdir()
    assert [path.name for path in checkpoints_in(tmp_path)] == ["checkpoint-10", "checkpoint-9"]


def test_the_state_comes_from_events_whatever_the_run_prints(tmp_path):
    run = Run(tmp_path)
    (tmp_path / "log.txt").write_text("steps       99 of up to 2 rows\noutput      /elsewhere\nstep 98/99  loss 1")
    events = EventLog(str(tmp_path / "events.jsonl"))
    with events.recording():
        assert progress_of(run.events()) is None
        events.planned(tmp_path / "taken", 0, 40)
        events.planned(tmp_path / "out", 0, 40)
        events.logged({"global_step": 6})
        events.progress(6.251, 100)
    (tmp_path / "out/checkpoint-5").mkdir(parents=True)
    assert progress_of(run.events()) == (6.25, 40)
    assert run.checkpoints() == [tmp_path / "out/checkpoint-5"]


@pytest.mark.parametrize("has_id", [True, False], ids=["now", "earlier version"])
def test_a_run_shows_nothing_of_a_later_run_in_its_folder(runs, tmp_path, has_id):
    run, output = recorded_run(runs, {"model": "m"}), tmp_path / "out"
    (output / "checkpoint-5").mkdir(parents=True)
    claim(output, None)
    os.utime(output / RUN_FILE, (1, 1))
    event = {"event": "planned", "output_dir": str(output), "step": 0, "total_steps": 9}
    write_jsonl(run.folder / "events.jsonl", [event | ({"run_id": run_id(output)} if has_id else {})])
    os.utime(run.folder / "log.txt", (2, 2))
    assert run.checkpoints() == [output / "checkpoint-5"]
    claim(output, None)
    assert (run.checkpoints(), run.results()) == ([], None)


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    drawn = curve("Loss", [Line(tuple((step, 9.0 if step == 54_321 else 1.0) for step in range(100_001)), BLUE)])
    assert len(drawn) < 30_000
    line = re.search(r'<path d="([^"]*)"[^>]*stroke: #3b82f6; stroke-width: 1.5', drawn)[1]
    points = [(float(x), float(y)) for x, y in re.findall(r"([0-9.]+) ([0-9.]+)", line)]
    (left, level), (right, _), (spike, top) = points[0], points[-1], min(points, key=lambda point: point[1])
    assert (spike - left) / (right - left) == pytest.approx(0.543, abs=0.002)
    assert top < level / 5


def test_a_plan_that_does_not_fit_shows_its_remedy_and_red_bars():
    result = {"fits": False, "device_gib": 30.0, "baseline_device_gib": 96.0, "max_length": 9, "settings": {}}
    verdict = "It does not fit: it needs 30 GiB. It would fit with: <this>."
    drawn = describe_plan(result | {"device": "cuda", "device_capacity_gib": 24.0, "verdict": verdict}, "")
    assert re.search('role="alert">.*It does not fit.*\nit needs 30 GiB. It would fit with: &lt;this&gt;.<', drawn)
    assert drawn.count('class="over"') == drawn.count('class="limit" style="left:25.0%"') == 2


@pytest.mark.parametrize(
    ("facts", "kind", "words"),
    [
        ({}, "good", "It fits. So would rows of 4,096 tokens.<"),
        ({"unchecked": ["disk"]}, "warning", "Whether it fits is not known"),
        ({"longest_limited_by": "model", "max_length": 5000}, "warning", "longer than the model&#39;s limit of 4,096"),
        ({"memory_basis": "bound"}, "good", "These are upper bounds"),
    ],
)
def test_a_plan_promises_only_what_was_checked(facts, kind, words):
    result = {"fits": True, "device": "cuda", "device_capacity_gib": 24.0, "device_gib": 9, "baseline_device_gib": 96}
    result |= {"max_length": 3000, "shard_len": 1500, "max_length_that_fits": 4096, "settings": {"tile_size": 512}}
    drawn = describe_plan(result | facts, "")
    assert re.findall(r'class="notice (\w+)"', drawn) == [kind]
    assert words in drawn
    assert re.search("shard_len 1,500<.*tile_size 512<", drawn)


def test_checkpoints_are_judged_as_resuming_judges_them(runs, options, tmp_path):
    def found(run):
        return dict(find_whole(list(map(str, run.checkpoints()))))["found"]

    run = stopped_run(runs, options | {"save_steps": 2})
    newest, older = run.checkpoints()
    assert found(run) == ("whole", str(newest), [])
    damage(newest)
    taken = find_checkpoint(SftOptions(**options, resume_from_checkpoint="auto"), [])
    assert found(run)[:2] == ("whole", str(older)) == ("whole", str(taken.folder))
    damage(older)
    assert found(run)[:2] == ("damaged", None)
    bare = stopped_run(runs, options | {"save_only_model": True, "output_dir": tmp_path / "bare"})
    assert found(bare) == ("weights only", None, [])


def test_time_left_is_at_the_pace_of_the_present_process():
    resumed = [{"event": "planned", "step": 80, "total_steps": 100, "time": 0}]
    marks = [{"event": "progress", "step": step, "time": time} for step, time in ((80.5, 500), (90.5, 530))]
    assert [seconds_left(resumed + marks[:count]) for count in range(3)] == [None, None, 28.5]


def test_an_early_end_is_explained_and_names_the_best_checkpoint(runs, tmp_path):
    run = recorded_run(runs, {"model": "m", "early_stop_interval": 2})
    events = EventLog(str(run.folder / "events.jsonl"))
    events.planned(tmp_path, 30, 100)
    events.write("finished", checkpoint="checkpoint-30", best_checkpoint="out/checkpoint-10")
    assert re.search("Finished early.*Best checkpoint: checkpoint-10", describe_run(run, "finished"))


def test_a_chat_whose_process_is_killed_says_so_and_goes_on(tmp_path):
    with closing(Commands()) as commands:
        chat, before = Chat(commands), set(psutil.Process().children())
        for number in range(2):
            chat.ask(Topic({"adapters": str(tmp_path)}, None), f"Question {number}", {})
            (process,) = until(lambda: set(psutil.Process().children()) - before)
            process.kill()
            until(lambda: not chat.turns[-1].is_open)
    assert [(turn.state, turn.error.partition("\n")[0]) for turn in chat.turns] == [("failed", KILLED)] * 2
    assert chat.held() is None
