"""What users type, paste, delete and edit while they work, and what the page then does. It runs in a real browser."""

import json
import re
import shutil
import signal
from contextlib import closing

import pytest
import torch
from huggingface_hub import constants
from playwright.sync_api import expect

import longspan
from longspan.ui.jobs.progress import read_records
from tests.dataset.mock_hub import mock_hubs
from tests.helpers import byte_tokenizer, chat, tiny_model, write_jsonl
from tests.ui.browser import (
    MARKS,
    ask,
    button,
    choose,
    click,
    command,
    field,
    fill,
    in_chinese,
    load,
    open_run,
    page,
    server,
    shows,
    try_checkpoint,
    unfold,
    upload,
    window,
)
from tests.ui.helpers import HOSTILE, Server, damage, finished_run, have_ended, stopped_run, until

pytestmark = [*MARKS, pytest.mark.exhaustive]
__all__ = ["page", "server", "window"]

PAIRS = [{"prompt": "Is it signed?", "chosen": "Yes.", "rejected": "No."}]


def test_a_typed_checkpoint_is_not_replaced_by_one_that_begins_alike(page, server, options, tmp_path):
    run = finished_run(server.runs, options | {"max_steps": 20, "save_steps": 2})
    typed, longer = run.output() / "checkpoint-2", run.output() / "checkpoint-20"
    click(page, "Try", "tab")
    expect(field(page, "checkpoint")).to_have_value(str(longer))
    field(page, "checkpoint").click()
    expect(page.get_by_role("option")).to_have_count(10)
    try_checkpoint(page, typed, "Export")
    expect(field(page, "checkpoint")).to_have_value(str(typed))
    fill(page, **{"export-folder": tmp_path / "merged"})
    with server.holding():
        click(page, "Export")
        until(lambda: server.jobs(f"--adapters {typed} "))
        click(page, "Cancel")
        shows(page, "exporting", "Cancelled.")

    field(page, "checkpoint").fill("checkpoint-18")  # the arrow keys still choose from the list
    for key in ("ArrowDown", "Enter"):
        field(page, "checkpoint").press(key)
    expect(field(page, "checkpoint")).to_have_value(str(run.output() / "checkpoint-18"))


def test_a_reply_without_spaces_shows_as_it_comes_and_can_be_cancelled(page, tmp_path):
    tokenizer = byte_tokenizer()
    model = tiny_model("llama", vocab_size=260, max_position_embeddings=2**20, tie_word_embeddings=False)
    with torch.no_grad():  # it writes "a" for ever
        for parameter in model.parameters():
            parameter.fill_(parameter.dim() == 1)
        model.model.embed_tokens.weight.fill_(1)
        model.lm_head.weight[tokenizer.convert_tokens_to_ids("a")] = 1
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    try_checkpoint(page, tmp_path)
    fill(page, max_new_tokens="512k")
    ask(page, "Go on.")
    shows(page, "chat", re.compile(r"aaaa\s+Writing…"))
    for name in ("Ask", "Cancel", "Free the device"):
        expect(button(page, name)).to_be_in_viewport(ratio=1)
    click(page, "Cancel")
    shows(page, "chat", re.compile(r"aaaa\s+Cancelled."))


def test_an_entry_shows_nothing_of_a_new_run_in_its_deleted_folder(page, server, options):
    old = stopped_run(server.runs, options)
    shutil.rmtree(options["output_dir"])
    new = finished_run(server.runs, options | {"max_steps": 6})
    open_run(page, old)
    shows(page, "status", "The output folder now holds another run.")
    expect(page.locator("#curves figure")).to_have_count(0)
    for name in ("Resume", "Try it", "Train it further"):
        expect(button(page, name)).to_be_disabled()
    expect(button(page, "Start over…")).to_be_enabled()
    open_run(page, new)
    expect(page.locator("#curves figure")).to_have_count(4)


def test_a_refusal_shows_and_stays_while_the_form_is_mended_and_the_run_then_opens_at_its_top(
    page, server, options, tmp_path
):
    open_run(page, finished_run(server.runs, options))  # or the Runs tab would be too short to stay scrolled
    click(page, "Train", "tab")
    load(page, options | {"max_length": 60, "output_dir": tmp_path / "refused"}, tmp_path)
    with server.holding():
        click(page, "Start training")
        shows(page, "starting", "Checking the model")
        fill(page, output_dir=tmp_path / "other")
    shows(page, "starting", re.compile("No run was started.*--truncation_strategy.*form has changed", re.DOTALL))
    fill(page, max_length=400)
    expect(command(page)).to_have_value(re.compile("--max_length 400"))
    shows(page, "starting", "--truncation_strategy: Advanced settings > Data")

    unfold(page, "Advanced settings", "Output")
    field(page, "report_to").scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 800
    click(page, "Start training")
    shows(page, "status", f"Output folder: {tmp_path / 'other'}")
    assert page.evaluate("scrollY") == 0
    expect(page.locator("#status .notice").first).to_be_in_viewport()


def test_after_the_data_has_changed_both_ways_out_are_buttons(page, server, options):
    run = stopped_run(server.runs, options | {"save_steps": 2})
    shutil.rmtree(run.checkpoints()[0])
    write_jsonl(options["dataset"], [chat("Mended?", f"Yes, {count}.") for count in range(5)])
    open_run(page, run)
    click(page, "Resume")
    shows(page, "status", "The data has changed since the checkpoint was saved.")
    assert "--" not in page.locator("#status .error").inner_text()
    expect(button(page, "Start over…")).to_be_enabled()
    in_chinese(page)
    shows(page, "status", "保存检查点之后，数据已被改动。")
    click(page, "用改动后的数据继续")
    shows(page, "status", re.compile(r"已完成。.*4 / 4", re.DOTALL))
    expect(button(page, "用改动后的数据继续")).to_be_hidden()
    assert [record["global_step"] for record in read_records(run.output())] == [1, 2, 3, 4]


@pytest.mark.parametrize("make", [stopped_run, finished_run])
def test_a_damaged_checkpoint_is_neither_tried_nor_trained_further(page, server, options, make):
    run = make(server.runs, options | {"save_steps": 2})
    newest, whole = run.checkpoints()
    damage(newest)
    open_run(page, run)
    shows(page, "status", re.compile(r"are damaged:\s+checkpoint-4"))
    click(page, "Train it further")
    expect(field(page, "adapters")).to_have_value(str(whole))
    shows(page, "train-message", f"The form now goes on from {whole}.")
    expect(page.locator("#train-message")).to_be_in_viewport()
    click(page, "Runs", "tab")
    click(page, "Try it")
    expect(field(page, "checkpoint")).to_have_value(str(whole))
    field(page, "checkpoint").click()
    expect(page.get_by_role("option")).to_have_count(1)


def test_advice_on_the_objective_can_be_followed_on_the_page(page, model_folder, options, tmp_path):
    fill(page, model=model_folder, dataset=write_jsonl(tmp_path / "pairs.jsonl", PAIRS))
    click(page, "Check")
    shows(page, "report", "To use dpo, choose it under Objective")
    advice = page.locator("#report .error").inner_text()
    assert "longspan" not in advice
    unfold(page, "Advanced settings", "Data")
    fill(page, columns=re.search("--columns '.*'", advice)[0])
    shows(page, "report", re.compile("preference data.*The form has changed since this error", re.DOTALL))
    click(page, "Check")
    expect(page.locator("#report mark")).to_have_text("⟦Yes.<|im_end|>⟧")

    fill(page, columns="", dataset=options["dataset"])
    in_chinese(page)
    choose(page, "rlhf_type", "dpo：偏好对")
    click(page, "检查")
    shows(page, "report", "要使用 sft，请在“训练”页的“训练目标”中选择它。")
    assert "longspan" not in page.locator("#report .error").inner_text()


def test_a_file_that_is_typed_and_uploaded_counts_once(page, options):
    fill(page, dataset=(typed := options["dataset"]))
    upload(page, "Upload data files", typed)
    shows(page, "train-message", "train.jsonl is already among the data, and counts once.")
    expect(field(page, "dataset")).to_have_value(str(typed))

    fill(page, dataset="")
    upload(page, "Upload data files", typed)
    expect(field(page, "dataset")).to_have_value(re.compile("uploads/"))
    fill(page, dataset=f"{field(page, 'dataset').input_value()}\n{typed}")
    expect(command(page)).to_have_value(f"longspan sft --dataset {typed}")
    in_chinese(page)
    shows(page, "remarks", "train.jsonl 已在训练数据中，只计一次。")


def test_runs_on_one_model_and_data_are_told_apart_and_their_curves_compared(page, server, options, tmp_path):
    first = finished_run(server.runs, options | {"run_name": HOSTILE})
    more = {"output_dir": tmp_path / "more", "learning_rate": 0.002, "adapters": first.checkpoints()[0]}
    second = finished_run(server.runs, options | more)
    open_run(page, second)
    newer, older = (page.locator("#runs label").nth(at) for at in range(2))
    for entry, run, rate in ((older, first, 0.01), (newer, second, 0.002)):
        expect(entry).to_contain_text(f"loss {read_records(run.output())[-1]['loss']:.4g}\nlearning_rate {rate}\n")
    expect(newer).to_contain_text(f"from #1 {HOSTILE}, checkpoint-4")

    green = page.locator("#curves figure").first.locator('path[style*="stroke: #16a34a"]')
    expect(green).to_have_count(0)
    choose(page, "other-runs", f"#1 {HOSTILE}")
    expect(green.first).to_be_attached()
    expect(page.locator("#curves .legend span")).to_have_text(["#2 tiny", f"#1 {HOSTILE}"])
    field(page, "other-runs").blur()
    in_chinese(page)
    expect(newer).to_contain_text(re.compile("损失 .*接续 #1 ", re.DOTALL))


def test_lengths_are_read_as_they_are_typed(page, server, train):
    for number, text in enumerate(("32,768", "32k", "３２７６８")):
        fill(page, max_length=text, model=number)
        expect(command(page)).to_have_value(f"longspan sft --model {number} --max_length 32768")
    fill(page, max_length="32.768")
    click(page, "Check")
    shows(page, "train-message", "It should be a number of tokens, such as 32768 or 32k.")

    try_checkpoint(page, train(), "Needle test")
    fill(page, needle_lengths="256,512")
    click(page, "Run the test")
    shows(page, "needle-message", "It should be 256512 for one length, or 256 512.")
    fill(page, needle_lengths="２５６， 1,024, 2k")
    with server.holding():
        click(page, "Run the test")
        until(lambda: server.jobs("--needle_lengths 256 1024 2048 "))
        click(page, "Cancel")
        shows(page, "needle", "Cancelled.")


def test_a_mistyped_path_keeps_the_conversation_and_an_edit_begins_a_new_one(page, train, tmp_path):
    (document := tmp_path / "lease.txt").write_text("Clause. " * 5)
    (empty := tmp_path / "empty.txt").touch()
    turns = page.locator("#chat article")

    def prompt_tokens(count):
        expect(turns.nth(count - 1)).to_contain_text("Tokens read")
        return sum(map(int, re.search(r"read: (\d+)\. Kept from before: (\d+)", turns.last.inner_text()).groups()))

    try_checkpoint(page, train())
    fill(page, document=document, max_new_tokens=4)
    ask(page, "One?")
    alone = prompt_tokens(1)
    fill(page, document=tmp_path / "laese.txt", question="Two?")
    click(page, "Ask")
    shows(page, "ask-message", "There is no such document.")
    expect(field(page, "question")).to_have_value("Two?")
    fill(page, document=empty)  # the path of another file, which only the model's process can refuse
    ask(page, "Two?")
    shows(page, "chat", "No reply.")
    fill(page, document=document)
    ask(page, "Two?")
    assert prompt_tokens(3) > alone
    assert "new conversation" not in page.locator("#chat").inner_text()

    document.write_text("Waiver. " * 5)
    ask(page, "Six?")
    assert prompt_tokens(4) == alone
    shows(page, "chat", "The document has changed on disk, so a new conversation begins here.")
    in_chinese(page)
    shows(page, "chat", "磁盘上的文档已被改动")


def test_a_loaded_file_is_called_by_its_name_and_cannot_run_code_unseen(page, tmp_path):
    (tmp_path / "my (1).yaml").write_text("model: m\ndataset: [")
    upload(page, "Load YAML", tmp_path / "my (1).yaml")
    shows(page, "train-message", "my (1).yaml is not valid YAML at line 2")
    assert "/" not in page.locator("#train-message").inner_text()

    load(page, {"external_plugins": ["<b>a.py"], "reward_funcs": ["f1", "b.py:f"], "trust_remote_code": True}, tmp_path)
    listed = r"\s+".join(["--external_plugins <b>a.py", "--reward_funcs b.py:f", "--trust_remote_code"])
    shows(page, "remarks", re.compile(rf"These settings run Python code on the server.*\s+{listed}"))


def test_a_forbidden_model_name_and_a_changed_password_are_called_what_they_are(window, options, tmp_path):
    with mock_hubs(tmp_path / "cache") as hubs:
        hubs.errors["one/naem"] = 403, ""
        variables = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "cache")}
        login = {"username": "ann", "password": "old"}
        with (
            closing(Server(tmp_path, "--login", "ann:old", **variables)) as server,
            window.context.browser.new_page(http_credentials=login) as page,
        ):
            page.goto(server.address)
            fill(page, model="one/naem", dataset=options["dataset"])
            click(page, "Check")
            shows(page, "report", re.compile("answered 403.*Check the name"))

            server.close()
            shows(page, "banners", "No connection to the server")
            server.flags = "--login", "ann:new"
            server.start()
            shows(page, "banners", "The server's password or token has changed.")
            assert "No connection" not in page.locator("#banners").inner_text()


@pytest.mark.simulated
def test_free_the_device_ends_the_process_that_holds_the_gpus_memory(page, server, train):
    def bytes_on_the_gpu(worker):
        worker.send_signal(signal.SIGUSR1)
        return json.loads(until(lambda: "".join(x.read_text() for x in server.folder.glob(f"gate/{worker.pid}"))))

    try_checkpoint(page, checkpoint := train())
    fill(page, max_new_tokens=4)
    ask(page, "One?")
    shows(page, "chat", "Tokens read")
    shows(page, "held", f"The chat keeps {checkpoint.name} loaded.")
    (worker,) = server.jobs("chat_worker")
    assert bytes_on_the_gpu(worker) > 0
    click(page, "Free the device")
    expect(button(page, "Free the device")).to_be_hidden()
    assert have_ended([worker]) and not server.jobs()

    ask(page, "Two?")  # the model is loaded again, and the conversation goes on
    turns = page.locator("#chat article")
    expect(turns).to_contain_text(["Tokens read"] * 2)
    with longspan.load(adapters=checkpoint, max_new_tokens=4, temperature=0) as model:
        wanted = model.ask("Two?", history=[("One?", model.ask("One?").response)])
    expect(turns.last).to_contain_text(f"Tokens read: {wanted.prompt_tokens}.")
