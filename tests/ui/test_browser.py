"""The page never misleads: what a user sees in a browser, on one server that starts real processes."""

import json
import re
import shlex
import shutil

import pytest
from playwright.sync_api import expect

import longspan
from longspan.options.read import read_command_line
from longspan.options.schema import SftOptions
from tests.helpers import chat, write_jsonl
from tests.ui.browser import (
    MARKS,
    ask,
    button,
    choose,
    click,
    command,
    field,
    fill,
    load,
    page,
    server,
    settle,
    shows,
    try_checkpoint,
    unfold,
    upload,
    window,
)
from tests.ui.helpers import HOSTILE, damage, have_ended, idle_run, stopped_run, until

pytestmark = MARKS
__all__ = ["page", "server", "window"]

CONTROLS = {"button", "checkbox", "combobox", "radio", "tab", "textbox", "DisclosureTriangle"}


@pytest.fixture(scope="module")
def checkpoint(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = write_jsonl(folder / "train.jsonl", [chat("How long?", "10 days.")])
    return longspan.sft(model=model_folder, dataset=data, output_dir=folder, max_steps=1, report_to="none").checkpoint


def test_a_start_that_is_refused_is_no_run_and_a_mended_one_is(page, server, options, tmp_path):
    output, system = tmp_path / HOSTILE, f"--seed=1 {HOSTILE}\nstep 9/9 "
    data = write_jsonl(tmp_path / "a; rm canary.jsonl", [chat("Say it.", "<img src=x onerror=alert(4)>; rm canary")])
    missing = tmp_path / "<b>gone.jsonl"
    load(page, options | {"dataset": missing, "output_dir": output, "system": system, "max_steps": 1}, tmp_path)
    with server.holding():
        button(page, "Start training").dblclick()
        shows(page, "starting", "Checking the model, the data and the output folder")
        settle(page)
    shows(page, "starting", re.compile(f"No run was started.*{re.escape(str(missing))}", re.DOTALL))
    assert (len(server.runs.all()), server.runs.listed(), output.exists()) == (1, [], False)
    click(page, "Runs", "tab")
    shows(page, "status", "No runs yet.")

    click(page, "Train", "tab")
    fill(page, dataset=data)
    shows(page, "starting", "The form has changed since this error.")
    assert read_command_line(shlex.split(command(page).input_value())[2:])["system"] == system
    click(page, "Start training")
    shows(page, "status", f"Output folder: {output}")
    shows(page, "status", "Finished.")
    shows(page, "log", "⟦<img src=x onerror=alert(4)>; rm canary<|im_end|>⟧")
    expect(page.locator("#runs label")).to_have_count(1)
    expect(page.locator("#runs, #log, #status, #settings").locator("img, script")).to_have_count(0)
    saved = json.loads((output / "args.json").read_text())
    assert (saved["system"], saved["seed"]) == (system, 42)
    assert server.no_shell_has_run()

    click(page, "Train it further")
    expect(field(page, "adapters")).to_have_value(str(output / "checkpoint-1"))


@pytest.mark.exhaustive
def test_check_needs_data_and_promises_no_more_than_the_models_limit(page, model_folder, tmp_path):
    fill(page, model=model_folder)
    click(page, "Check")
    shows(page, "train-message", "No data was named.")

    pairs = [
        {"prompt": f"{name}. " * 30 + question, "chosen": "<b>Yes</b>", "rejected": "No"}
        for name in ("Lease", "Deed", "Will")
        for question in ("Is it signed?", "Is it dated?")
    ]
    fill(page, dataset=write_jsonl(tmp_path / "pairs.jsonl", pairs))
    choose(page, "rlhf_type", "dpo: preference pairs")
    expect(command(page)).to_have_value(re.compile("^longspan rlhf "))
    click(page, "Check")
    shows(page, "report", "It fits. So would rows of 512 tokens, the model's limit.")
    shows(page, "report", re.compile("only about [0-9]+% of their tokens are computed"))
    expect(page.locator("#report mark").first).to_have_text("⟦<b>Yes</b><|im_end|>⟧")
    page.get_by_text("中文").click()
    shows(page, "report", "显存够用。")
    fill(page, max_length=100)
    shows(page, "report", "表单在这次检查之后已被修改。")
    expect(page.locator("#report .good")).to_have_count(0)


def test_helps_and_errors_say_what_is_so_in_both_languages(page):
    unfold(page, "Advanced settings", "Data", "Steps")
    expect(page.locator("#columns .info-text")).to_have_text(SftOptions.model_fields["columns"].description)
    fill(page, max_length="<script>alert(1)</script>", seed="x")
    click(page, "Check")
    shows(page, "train-message", "--max_length cannot be '<script>alert(1)</script>'.")
    shows(page, "train-message", "--seed: Advanced settings > Steps")
    page.get_by_label("--max_length").fill("")
    shows(page, "train-message", re.compile("--seed cannot be 'x'.*The form has changed since this error", re.DOTALL))

    fill(page, seed="")
    page.get_by_text("中文").click()
    expect(page.locator("#columns .info-text")).to_have_text(re.compile(r'指定.*"notes": "_"}.*；_ 表示丢弃'))
    click(page, "开始训练")
    shows(page, "train-message", "还没有指定模型。")
    assert "named" not in page.locator("#train-message").inner_text()


def test_every_click_shows_at_once_and_counts_once(page, server, options, tmp_path):
    uploads = []
    page.route("**/gradio_api/upload*", lambda route: uploads.append(route), times=1)
    upload(page, "Upload data files", options["dataset"])
    expect(page.get_by_text("Uploading…")).to_be_visible()
    until(lambda: page.title() and uploads)[0].continue_()
    shows(page, "train-message", "Uploaded train.jsonl.")
    expect(page.get_by_text("Uploading…")).to_be_hidden()
    write_jsonl(options["dataset"], [chat("Mended?", "Yes.")])
    upload(page, "Upload data files", options["dataset"])
    shows(page, "train-message", "Uploaded train.jsonl, in place of")
    expect(field(page, "dataset")).to_have_value(re.compile(r"^[^\n]+$"))
    assert "Mended?" in (server.folder / field(page, "dataset").input_value()).read_text()

    field(page, "model").press_sequentially("my-model")
    expect(command(page)).to_have_value(re.compile("--model my-model --dataset"))
    with server.holding():
        button(page, "Check").dblclick()
        shows(page, "report", "Reading the data…")
        settle(page)
        (first,) = server.jobs("run_check")
        fill(page, max_length=99)
        shows(page, "report", "The form has changed")
        click(page, "Check")  # the second check does not wait for the first
        shows(page, "report", "Reading the data…")
        until(lambda: have_ended([first]))
        click(page, "Cancel")
        shows(page, "report", "Cancelled.")
        assert not server.jobs("run_check")


@pytest.mark.exhaustive
def test_the_form_keeps_its_content_through_yaml_a_change_of_language_and_a_reload(page, tmp_path):
    load(page, {"model": "m", "train_type": "full", "ulysses_world_size": 4, "deepspeed": "zero3"}, tmp_path)
    page.get_by_text("中文").click()
    expect(page.get_by_text("已加载 given.yaml。")).to_be_visible()
    expect(page.get_by_text("Loaded given.yaml.")).to_be_hidden()
    fill(page, max_length=10_000_000)
    expect(page.get_by_role("textbox", name="等效命令")).to_have_value(re.compile("10000000"))
    page.reload()
    unfold(page, "高级设置", "并行策略")
    expect(page.get_by_label("启用序列并行（Ulysses）")).to_be_checked()
    page.get_by_label("设备数量").fill("3")
    with page.expect_download() as download:
        click(page, "保存为 YAML")
    wanted = {"model": "m", "tuner_type": "full", "max_length": 10**7, "sequence_parallel_size": 3, "shard": "full"}
    assert read_command_line([str(download.value.path())]) == wanted


@pytest.mark.exhaustive
def test_resume_says_what_will_happen_and_starting_over_is_asked_first(page, server, options):
    run, output = stopped_run(server.runs, options | {"save_steps": 2}), options["output_dir"]
    damage(output / "checkpoint-4")
    click(page, "Runs", "tab")
    page.locator("#runs label").click()
    shows(page, "status", "Resume goes on from checkpoint-2. Newer ones are damaged")
    expect(button(page, "Resume")).to_be_enabled()
    moved = output.rename(output.with_name("moved"))
    shows(page, "status", "The output folder has been moved or deleted.")
    damage(moved / "checkpoint-2")
    moved.rename(output)
    shows(page, "status", "It cannot be resumed: all its checkpoints are damaged.")
    expect(button(page, "Resume")).to_be_disabled()

    with server.holding():
        click(page, "Start over…")
        expect(page.get_by_text("Train again from the beginning, as a new run?")).to_be_visible()
        assert server.runs.all() == [run]
        click(page, "Yes, start over")
        shows(page, "status", "Starting:")
        new, old = server.runs.all()
        assert (old, new.options | {"add_version": False}) == (run, run.options)
        assert "add_version" not in new.options
        new.stop()


def test_runs_are_told_apart_and_stop_ends_the_chosen_one_after_a_reload(page, server, tmp_path):
    runs = []
    for name in ("leases", "deeds"):
        events = [{"event": "planned", "output_dir": str(tmp_path / name), "step": 0, "total_steps": 100}]
        events += [{"event": "progress", "step": step, "time": 60 * step} for step in (5, 10.5)]
        (tmp_path / name).mkdir()
        runs.append(idle_run(server.runs, {"model": "a/tiny", "dataset": [f"data/{name}.csv"], "seed": 7}, events))
    click(page, "Runs", "tab")
    page.get_by_label(re.compile(rf"tiny · running\s+leases.csv\s+{tmp_path.name}/leases")).click()
    shows(page, "status", re.compile(r"Steps done\s+10 / 100\s+Time left: about 1:29:30"))
    shows(page, "settings", re.compile(r"data/leases.csv\s+--seed\s+7"))

    page.reload()
    shows(page, "settings", "data/leases.csv")
    settle(page)
    click(page, "Stop and save")
    shows(page, "status", "Stopped.")
    assert [run.state() for run in runs] == ["stopped", "running"]


@pytest.mark.exhaustive
def test_cancel_ends_a_job_says_so_and_keeps_the_heat_map(page, server, checkpoint):
    try_checkpoint(page, checkpoint, "Needle test")
    click(page, "Run the test")  # with the default lengths, on a model that is limited to 512
    heat_map = page.locator("#needle section").filter(has_text=str(checkpoint)).get_by_alt_text("Heat map")
    assert heat_map.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
    expect(button(page, "Cancel")).to_be_disabled()

    fill(page, needle_lengths="256, 300")
    with server.holding():
        click(page, "Run the test")
        shows(page, "needle", "Working…")
        (job,) = server.jobs("--needle_lengths 256 300 ")
        click(page, "Cancel")
        shows(page, "needle", "Cancelled.")
        assert have_ended([job])
    assert "Working…" not in page.locator("#needle").inner_text()
    expect(heat_map).to_be_visible()


def test_the_chosen_checkpoint_stays_and_no_question_is_dropped(page, server, options, checkpoint, tmp_path):
    try_checkpoint(page, checkpoint)
    field(page, "checkpoint").click()
    gone, other = stopped_run(server.runs, options | {"save_steps": 2}).checkpoints()
    expect(page.get_by_role("option")).to_have_count(2)  # although the list was open meanwhile
    field(page, "checkpoint").blur()
    click(page, "Runs", "tab")
    with page.expect_response("**/run/find_newest"):
        click(page, "Try", "tab")
    settle(page)
    expect(field(page, "checkpoint")).to_have_value(str(checkpoint))
    field(page, "checkpoint").click()
    click(page, str(gone), "option")
    shutil.rmtree(gone)
    shows(page, "checkpoint-warning", "There is no such folder.")
    field(page, "checkpoint").click()
    expect(page.get_by_role("option")).to_have_text([re.compile(re.escape(str(other)))])
    click(page, str(other), "option")

    turns = page.locator("#chat article")
    with server.holding():
        ask(page, "First?")
        ask(page, "Second?")
        expect(turns).to_contain_text([re.compile("First.*Loading the model"), re.compile("Second.*Waiting for")])
        shows(page, "chat", f"Checkpoint: {other}")
        click(page, "Cancel")
        expect(turns).to_contain_text(["Cancelled.", "Cancelled."])
        assert not server.jobs("chat_worker")


@pytest.mark.exhaustive
def test_forms_and_jobs_outlive_a_network_cut_and_a_reload(page, server, checkpoint, tmp_path):
    fill(page, model="typed before")
    try_checkpoint(page, checkpoint, "Export")
    page.get_by_label("Export to").fill(str(tmp_path / "merged"))
    page.evaluate("window.isTheSamePage = true")
    with server.holding():
        click(page, "Export")
        shows(page, "exporting", "Working…")
        page.context.set_offline(True)
        shows(page, "banners", "No connection to the server")
        click(page, "Ask", "tab")
        fill(page, question="typed during the cut")
        click(page, "Ask")
        shows(page, "banners", "did not answer your last click")
        page.context.set_offline(False)
        expect(page.get_by_text("No connection to the server")).to_be_hidden()
        assert page.evaluate("window.isTheSamePage")

        page.reload()
        expect(field(page, "question")).to_have_value("typed during the cut")
        expect(field(page, "checkpoint")).to_have_value(str(checkpoint))
        click(page, "Export", "tab")
        shows(page, "exporting", "Working…")
    shows(page, "exporting", re.compile(rf"Checkpoint: {checkpoint}\s+Saved in {tmp_path / 'merged'}"))
    assert (tmp_path / "merged/model.safetensors").exists()
    click(page, "Train", "tab")
    expect(field(page, "model")).to_have_value("typed before")


@pytest.mark.exhaustive
def test_a_second_question_starts_no_process_and_reads_only_its_own_tokens(page, server, checkpoint, tmp_path):
    (document := tmp_path / "contract.txt").write_text("Clause. " * 25)
    try_checkpoint(page, checkpoint)
    upload(page, "Upload a document", document)
    expect(field(page, "document")).to_have_value(re.compile("uploads/.*/contract.txt"))
    fill(page, max_new_tokens=8)
    turns, questions = page.locator("#chat article"), [HOSTILE, "How long?"]
    with server.holding():
        ask(page, questions[0])
        page.reload()
        shows(page, "chat", "Loading the model…")
    expect(turns.first).to_contain_text("Kept from before: 0.")
    (worker,) = server.jobs("chat_worker")
    with server.holding():  # so a new process would never answer
        worker.suspend()
        ask(page, "Never mind.")
        shows(page, "chat", "Working…")
        click(page, "Cancel")
        shows(page, "chat", "Cancelling…")
        ask(page, questions[1])
        worker.resume()
        expect(turns).to_contain_text(["Tokens read", "Cancelled.", "Tokens read"])
    assert server.jobs("chat_worker") == [worker]

    with longspan.load(adapters=checkpoint, max_new_tokens=8, temperature=0) as model:
        first = model.ask(questions[0], file=document)
        second = model.ask(questions[1], file=document, history=[(questions[0], first.response)])
    expect(turns.locator(".reply")).to_have_text([first.response, "", second.response])
    read, kept = map(int, re.search(r"read: (\d+)\. Kept from before: (\d+)", turns.last.inner_text()).groups())
    assert read + kept == second.prompt_tokens
    assert kept >= first.prompt_tokens > len(document.read_text())

    ask(page, "Too long. " * 60)
    shows(page, "chat", "--rope_scaling: Loading options")
    click(page, "Free the device")
    expect(button(page, "Free the device")).to_be_hidden()
    assert have_ended([worker])
    assert server.no_shell_has_run()


def test_every_control_has_a_name_for_screen_readers(page, server):
    def check(expected):
        nodes = page.context.new_cdp_session(page).send("Accessibility.getFullAXTree")["nodes"]
        found = [(x["role"]["value"], x["name"]["value"]) for x in nodes if not x["ignored"] and "name" in x]
        assert sum(role in CONTROLS for role, _ in found) >= expected
        assert [role for role, name in found if role in CONTROLS and not re.search(r"\w", name)] == []

    unfold(page, "Advanced settings")
    for section in page.locator("button.label-wrap:not(.open):visible").element_handles():
        section.click()
    expect(field(page, "report_to")).to_be_visible()
    check(len(SftOptions.model_fields) - 2)  # two fields appear only with their objective
    idle_run(server.runs, {"model": "tiny"}, [])
    click(page, "Runs", "tab")
    expect(page.get_by_role("group", name="Runs").get_by_role("radio")).to_be_visible()
    expect(page.get_by_role("group", name="Language")).to_be_visible()
    check(10)
    click(page, "Try", "tab")
    unfold(page, "Loading options")
    panels = {"Ask": "question", "Evaluate": "eval-rows", "Needle test": "haystack", "Export": "export-folder"}
    for panel, name in panels.items():
        click(page, panel, "tab")
        expect(field(page, name)).to_be_visible()
        check(25)
