"""The page in headless Chromium, on a real server that starts real runs."""

import json
import os
import re
import shlex
import shutil
import signal
from contextlib import closing

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from longspan.cli import main
from longspan.options.read import read_command_line
from longspan.ui.jobs.progress import read_records
from tests.helpers import chat, write_jsonl
from tests.ui.helpers import HOSTILE, PATIENCE, Server, end_runs, have_ended, processes_of, until

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(not BROWSER, reason="The web page's tests need a browser: apt-get install chromium"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with closing(Server(tmp_path_factory.mktemp("server"))) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu"])


@pytest.fixture
def page(server, browser):
    """The page, open. It must ask no other host for anything, and no script may open a dialog."""
    with browser.new_page(viewport={"width": 1280, "height": 1000}, locale="en-US", reduced_motion="reduce") as page:
        page.set_default_timeout(PATIENCE * 1000)
        requests, dialogs = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        page.goto(server.url)
        yield page
    end_runs(server.runs)
    assert not [url for url in requests if not url.startswith((server.url, "data:", "blob:"))]
    assert not dialogs


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def unfold(page, *titles):
    for title in titles:
        page.locator("button.label-wrap").filter(has=page.get_by_text(title, exact=True)).click()


def field(page, name):
    return page.locator(f"#{name}").locator("input, textarea")


def fill(page, **values):
    for name, value in values.items():
        field(page, name).fill(str(value))


def upload(page, button, path):
    with page.expect_file_chooser() as chooser:
        click(page, button)
    chooser.value.set_files(path)


def load(page, options, folder):
    (folder / "given.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(options, default=str))))
    upload(page, "Load YAML", folder / "given.yaml")
    expect(page.locator("#train-message")).to_contain_text("Loaded given.yaml")


def last_step(output):
    return max((record["global_step"] for record in read_records(output)), default=0)


def fill_and_check(page, model_folder, folder):
    records = [chat("Clause. " * 3 * index + "How long?", "<script>alert(1)</script>; rm canary") for index in range(6)]
    fill(page, model=model_folder, max_length=180, output_dir=folder / "out")
    upload(page, "Upload data files", write_jsonl(folder / "mine.jsonl", records))
    expect(field(page, "dataset")).to_have_value(re.compile("uploads/.*/mine.jsonl"))
    unfold(page, "Advanced settings", "Data", "Steps", "Parallel strategy", "Output")
    field(page, "truncation_strategy").click()
    click(page, "delete", "option")
    page.get_by_label("Enable sequence parallelism (Ulysses)").check()
    fill(page, max_steps=100_000, gradient_accumulation_steps=1, logging_steps=1, report_to="none")

    click(page, "Check")
    report = page.locator("#report")
    expect(report).to_contain_text("It fits.")
    expect(report).to_contain_text("seq_len 162 → shard_len 81 per device")
    expect(report).to_contain_text("Rows over max_length (180), in red: 1.")
    expect(report.locator(".over")).to_have_count(1)
    expect(report.locator(".limit")).to_have_count(2)  # the device's size, on this run's bar and the stock model's
    expect(report.locator("mark")).to_have_text("⟦<script>alert(1)</script>; rm canary<|im_end|>⟧")
    fill(page, seed=7)
    expect(page.get_by_text("The form has changed since this check.")).to_be_visible()


def restart_during_a_run(page, server, output):
    """The page stays open."""
    os.killpg(server.process.pid, signal.SIGKILL)
    server.process.communicate()
    step = last_step(output)
    until(lambda: last_step(output) > step + 1)
    server.start()
    step = last_step(output)
    status = page.locator("#status")
    until(lambda: any(int(shown) > step for shown in re.findall(r"(\d+) / 100000", status.inner_text())))
    page.reload()
    expect(page.locator("#runs label").first).to_contain_text("tiny · running")


def ask(page, checkpoint, folder, capfd):
    (document := folder / "contract.txt").write_text("Clause. " * 40)
    click(page, "Try", "tab")
    expect(field(page, "checkpoint")).to_have_value(str(checkpoint))
    upload(page, "Upload a document", document)
    expect(page.get_by_label("Document (optional)")).to_have_value(re.compile("uploads/.*/contract.txt"))
    page.get_by_label("Most tokens in the reply").fill("24")
    fill(page, question=HOSTILE)
    click(page, "Ask")
    capfd.readouterr()
    asked = ["--file", str(document), "--prompt", HOSTILE, "--max_new_tokens", "24", "--temperature", "0"]
    assert main(["infer", "--adapters", str(checkpoint), *asked]) == 0
    assert (reply := capfd.readouterr().out.rstrip("\n"))
    expect(page.locator("#asking")).to_contain_text("Done.")
    assert field(page, "reply").input_value().rstrip("\n") == reply


def export_and_find_needles(page, folder):
    click(page, "Export", "tab")
    page.get_by_label("Export to").fill(str(folder / "merged"))
    click(page, "Export")
    click(page, "Needle test", "tab")
    page.get_by_label("Lengths in tokens").fill("300 400")
    page.get_by_label("Depths").fill("0.5")
    click(page, "Run the test")
    assert page.get_by_alt_text("Heat map").evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
    click(page, "Export", "tab")
    expect(page.locator("#exporting")).to_contain_text(f"Saved in {folder / 'merged'}")
    assert (folder / "merged/model.safetensors").exists()


@pytest.mark.exhaustive
def test_two_ranks_from_the_form_to_a_reply_through_a_reload_and_a_server_restart(
    page, server, model_folder, tmp_path, capfd
):
    """One run for all of it, since each process takes seconds to import torch."""
    fill_and_check(page, model_folder, tmp_path)
    click(page, "Start training")
    status = page.locator("#status")
    expect(status.locator("figure")).to_have_count(4)
    run, (output,) = server.runs.all()[0], (tmp_path / "out").iterdir()
    processes = processes_of(run)
    assert {process.environ().get("RANK") for process in processes[1:]} >= {"0", "1"}

    page.reload()
    expect(status.get_by_text("Running.")).to_be_visible()
    expect(status.locator("figure")).to_have_count(4)
    click(page, "Stop and save")
    expect(status).to_contain_text("Stopped. Resume goes on")
    stopped_at = last_step(output)
    expect(status).to_contain_text(f"from checkpoint-{stopped_at}.")
    assert have_ended(processes[1:])

    click(page, "Resume")
    until(lambda: last_step(output) > stopped_at)
    restart_during_a_run(page, server, output)
    click(page, "Stop and save")
    expect(status).to_contain_text("Stopped. Resume goes on")
    assert f"after step {stopped_at}, from {output}/checkpoint-{stopped_at}" in run.log()
    assert [record["global_step"] for record in read_records(output)] == list(range(1, last_step(output) + 1))

    ask(page, output / f"checkpoint-{last_step(output)}", tmp_path, capfd)
    export_and_find_needles(page, tmp_path)
    assert server.no_shell_has_run()


def test_bad_input_is_explained_in_the_commands_words(page, server, model_folder, tmp_path):
    message = page.locator("#train-message")
    click(page, "Start training")
    expect(message).to_have_text("longspan: No model was named. Add --model with a hub id or a folder.")
    missing = tmp_path / "<b>gone; rm canary.jsonl"
    fill(page, model=model_folder, dataset=missing, max_length="<script>alert(1)</script>")
    click(page, "Check")
    expect(message).to_contain_text("longspan: --max_length cannot be '<script>alert(1)</script>'.")

    fill(page, max_length="")
    click(page, "Check")
    click(page, "Start training")
    for place in ("#status", "#report"):
        expect(page.locator(f"{place} .error")).to_contain_text(re.compile(f"longspan: .*{re.escape(str(missing))}"))
    expect(page.locator("#runs label").first).to_contain_text("tiny · failed")
    click(page, "Train", "tab")
    fill(page, dataset="")
    click(page, "Runs", "tab")
    click(page, "Copy settings to the form")
    expect(field(page, "dataset")).to_have_value(str(missing))
    assert server.no_shell_has_run()


def test_markup_and_shell_syntax_stay_text(page, server, options, tmp_path):
    output, system = tmp_path / HOSTILE, f"--seed=1 {HOSTILE}\nstep 9/9 "
    data = write_jsonl(tmp_path / "a; rm canary.jsonl", [chat("Say it.", "<img src=x onerror=alert(4)>; rm canary")])
    load(page, options | {"dataset": data, "output_dir": output, "system": system, "max_steps": 1}, tmp_path)
    expect(field(page, "command")).to_have_value(re.compile("--system"))
    assert read_command_line(shlex.split(field(page, "command").input_value())[2:])["system"] == system

    click(page, "Start training")
    expect(page.locator("#status")).to_contain_text(f"Output folder: {output}")
    expect(page.locator("#status")).to_contain_text("Finished.")
    expect(page.locator("#log")).to_contain_text("⟦<img src=x onerror=alert(4)>; rm canary<|im_end|>⟧")
    expect(page.locator("#log, #status").locator("img, script")).to_have_count(0)
    saved = json.loads((output / "args.json").read_text())
    assert (saved["system"], saved["seed"]) == (system, 42)
    assert server.no_shell_has_run()


def test_the_form_keeps_its_content_through_yaml_and_a_change_of_language(page, tmp_path):
    load(page, {"model": "m", "train_type": "full", "ulysses_world_size": 4, "deepspeed": "zero3"}, tmp_path)
    fill(page, max_length=10_000_000)
    page.get_by_text("中文").click()
    unfold(page, "高级设置", "并行策略")
    expect(page.get_by_label("启用序列并行（Ulysses）")).to_be_checked()
    expect(page.get_by_text("已加载 given.yaml。")).to_be_visible()
    expect(page.get_by_text("Loaded given.yaml.")).to_be_hidden()
    page.get_by_label("设备数量").fill("3")
    with page.expect_download() as download:
        click(page, "保存为 YAML")
    wanted = {"model": "m", "tuner_type": "full", "max_length": 10**7, "sequence_parallel_size": 3, "shard": "full"}
    assert read_command_line([str(download.value.path())]) == wanted

    page.reload()
    expect(page.get_by_role("button", name="开始训练")).to_be_visible()
