"""The slowest end-to-end tests of the page, each with several real processes."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from longspan.ui.jobs.progress import read_records
from tests.helpers import chat, write_jsonl
from tests.ui.browser import (
    MARKS,
    ask,
    button,
    choose,
    click,
    field,
    fill,
    load,
    page,
    server,
    shows,
    unfold,
    upload,
    window,
)
from tests.ui.helpers import have_ended, processes_of, stopped_run, until

pytestmark = MARKS
__all__ = ["page", "server", "window"]


def last_step(output):
    return max((record["global_step"] for record in read_records(output)), default=0)


def fill_and_check(page, model_folder, folder):
    records = [chat("Clause. " * 3 * index + "How long?", "<script>alert(1)</script>; rm canary") for index in range(6)]
    fill(page, model=model_folder, max_length=180, output_dir=folder / "out")
    upload(page, "Upload data files", write_jsonl(folder / "mine.jsonl", records))
    expect(field(page, "dataset")).to_have_value(re.compile("uploads/.*/mine.jsonl"))
    unfold(page, "Advanced settings", "Data", "Steps", "Parallel strategy", "Output")
    choose(page, "truncation_strategy", "delete")
    page.get_by_label("Enable sequence parallelism (Ulysses)").check()
    fill(page, max_steps=100_000, gradient_accumulation_steps=1, logging_steps=1, report_to="none")

    click(page, "Check")
    report = page.locator("#report")
    expect(report).to_contain_text("It fits.")
    expect(report).to_contain_text("seq_len 162 → shard_len 81")
    expect(report).to_contain_text("Rows over --max_length (180), in red: 1.")
    expect(report.locator(".over")).to_have_count(1)
    expect(report.locator(".limit")).to_have_count(3)  # the device's size, on each bar
    expect(report.locator("mark")).to_have_text("⟦<script>alert(1)</script>; rm canary<|im_end|>⟧")
    fill(page, seed=7)
    expect(report).to_contain_text("The form has changed since this check.")


def restart_during_a_run(page, server, output):
    """The page stays open, and follows the new server."""
    os.killpg(server.process.pid, signal.SIGKILL)
    server.process.communicate()
    step = last_step(output)
    until(lambda: last_step(output) > step + 1)
    server.start()
    step = last_step(output)
    status = page.locator("#status")
    until(lambda: any(int(shown) > step for shown in re.findall(r"(\d+) / 100000", status.inner_text())))
    expect(page.locator("#runs label").first).to_contain_text("tiny · running")


def follow_the_advice_for_a_long_question(page):
    fill(page, max_new_tokens=4)
    ask(page, question := "Too long. " * 60)
    shows(page, "chat", "--rope_scaling: Loading options")
    unfold(page, "Loading options")
    choose(page, "try-rope_scaling", "yarn")
    fill(page, **{"try-max_model_len": 2048})
    ask(page, question)
    shows(page, "chat", "Tokens read: 6")


@pytest.mark.exhaustive
def test_two_ranks_from_the_form_to_a_reply_through_a_reload_and_a_server_restart(page, server, model_folder, tmp_path):
    """One run covers all these steps, because each new process takes seconds to import torch."""
    fill_and_check(page, model_folder, tmp_path)
    click(page, "Start training")
    status = page.locator("#status")
    expect(page.locator("#curves figure")).to_have_count(4)
    run, (output,) = server.runs.all()[0], (tmp_path / "out").iterdir()
    processes = processes_of(run)
    assert {process.environ().get("RANK") for process in processes[1:]} >= {"0", "1"}

    page.reload()
    expect(status.get_by_text("Running.")).to_be_visible()
    expect(page.locator("#curves figure")).to_have_count(4)
    click(page, "Stop and save")
    expect(status).to_contain_text("Resume goes on")
    stopped_at = last_step(output)
    expect(status).to_contain_text(f"from checkpoint-{stopped_at}.")
    assert have_ended(processes[1:])

    click(page, "Resume")
    until(lambda: last_step(output) > stopped_at)
    restart_during_a_run(page, server, output)
    click(page, "Stop and save")
    expect(status).to_contain_text("Resume goes on")
    assert f"after step {stopped_at}, from {output}/checkpoint-{stopped_at}" in run.log()
    assert [record["global_step"] for record in read_records(output)] == list(range(1, last_step(output) + 1))

    click(page, "Try it")
    expect(field(page, "checkpoint")).to_have_value(str(output / f"checkpoint-{last_step(output)}"))
    follow_the_advice_for_a_long_question(page)
    assert server.no_shell_has_run()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"model": "./no-model"}, "no-model"),
        ({"max_length": 60}, "--truncation_strategy: Advanced settings > Data"),
        ({"output_dir": "canary/run"}, "is not a writable folder"),
    ],
)
def test_what_check_refuses_does_not_start(page, server, options, tmp_path, mistake, words):
    load(page, options | mistake, tmp_path)
    click(page, "Check")
    shows(page, "report", words)
    click(page, "Start training")
    shows(page, "starting", "No run was started.")
    shows(page, "starting", words)
    assert not server.runs.listed()
    click(page, "Runs", "tab")
    shows(page, "unlisted", "was refused.")


@pytest.mark.exhaustive
def test_a_run_without_optimizer_state_starts_over_beside_its_checkpoints(page, server, options):
    old = stopped_run(server.runs, options | {"save_only_model": True})
    click(page, "Runs", "tab")
    page.locator("#runs label").click()
    shows(page, "status", "It cannot be resumed: with --save_only_model")
    expect(button(page, "Resume")).to_be_disabled()
    click(page, "Start over…")
    click(page, "Yes, start over")
    shows(page, "status", "Finished.")
    assert server.runs.all()[0].output().parent == old.output()
    assert old.checkpoints() == [options["output_dir"] / "checkpoint-4"]

    click(page, "Train it further")
    fill(page, model="")
    click(page, "Start training")
    expect(page.locator("#runs label")).to_have_count(3)
    shows(page, "settings", "--adapters")
    shows(page, "status", "Finished.")
