"""Each job that the page offers, from the form to its result, in a real browser."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

import longspan
from examples.contracts import write_folder
from longspan.ui.jobs.progress import latest
from longspan.ui.jobs.runs import Run, Runs
from tests.helpers import write_jsonl
from tests.pictures import write_images, write_scan
from tests.serving.test_formats import RECORDER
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
from tests.ui.helpers import HOSTILE, finished_run

pytestmark = [*MARKS, pytest.mark.exhaustive]
__all__ = ["page", "server", "window"]

QUESTIONS = [{"question": f"{number}. {HOSTILE}", "answer": f"{number} days."} for number in range(8)]
PAIRS = [{"prompt": f"Is clause {number} signed?", "chosen": "Yes.", "rejected": "No."} for number in range(8)]
LABELLED = [{"text": f"Clause {number}.", "label": ["<b>lease", "deed"][number % 2]} for number in range(8)]
SHEET = "File name,Question,Answer\n2024/Lease (1) & 租约.txt,How long?,90 days.\n2025/Lease (1) & 租约.txt,Who?,Ann.\n"


@pytest.fixture(scope="module")
def finished(server, model_folder, tmp_path_factory):
    """Gives a finished run on these rows, and puts it into the server's list. Each is trained only once."""
    kept, made = Runs(tmp_path_factory.mktemp("entries")), {}

    def run(rows, **more):
        if (key := repr((rows, more))) not in made:
            folder = tmp_path_factory.mktemp("finished")
            options = {"model": model_folder, "dataset": write_jsonl(folder / "rows.jsonl", rows), "max_steps": 3}
            options |= {"output_dir": folder, "logging_steps": 1, "report_to": "none", "split_dataset_ratio": 0.25}
            made[key] = finished_run(kept, options | more)
        return Run(shutil.copytree(made[key].folder, server.runs.folder / made[key].folder.name))

    return run


@pytest.fixture
def documents(tmp_path):
    for year in ("2024", "2025", ".git"):
        (tmp_path / "leases" / year).mkdir(parents=True)
        (tmp_path / "leases" / year / "Lease (1) & 租约.txt").write_text(f"<i>Signed in {year}.")
    return tmp_path / "leases"


def captions(page):
    return page.locator("#curves figcaption .in-en:first-child")


def test_a_folder_of_documents_with_its_sheet_is_uploaded_checked_and_trained(page, server, model_folder, documents):
    (documents / "questions.csv").write_text(SHEET)
    for number in range(1100):  # more files than Gradio takes in one request
        (documents / f"note-{number}.txt").write_text("Unused.")
    fill(page, model=model_folder, output_dir=documents.parent / "out")
    upload(page, "Upload a folder of documents and questions", documents)
    shows(page, "train-message", "Uploaded leases.")
    kept = server.folder / field(page, "dataset").input_value()
    names = [
        {path.relative_to(top) for path in top.rglob("*.*") if ".git" not in path.parts} for top in (kept, documents)
    ]
    assert names[0] == names[1] and not (kept / ".git").exists()

    click(page, "Check")
    shows(page, "report", re.compile(r"<i>Signed in 2024\..*How long\?.*⟦90 days\."))
    click(page, "Start training")
    shows(page, "status", "Finished.")
    shows(page, "log", "2 rows of")


def test_pdf_and_word_files_are_uploaded_with_their_sheet_and_shown_as_the_model_sees_them(
    page, model_folder, tmp_path
):
    write_folder(tmp_path / "contracts", 4)
    fill(page, model=model_folder)
    in_chinese(page)
    upload(page, "上传数据文件", sorted((tmp_path / "contracts").iterdir()))
    expect(field(page, "dataset")).to_have_value(re.compile(r"^[^\n]+/questions-and-others$"))
    click(page, "检查")
    page.get_by_text(re.compile(r"模型看到的 .*\.pdf 的开头")).click()
    shows(page, "report", "Fees")


@pytest.mark.parametrize("is_sheet_first", [True, False])
def test_a_sheet_that_is_uploaded_apart_finds_its_documents(page, model_folder, documents, tmp_path, is_sheet_first):
    (sheet := tmp_path / "questions.csv").write_text(SHEET)
    steps = [("Upload data files", sheet), ("Upload a folder of documents and questions", documents)]
    for name, path in steps if is_sheet_first else steps[::-1]:
        upload(page, name, path)
        shows(page, "train-message", f"Uploaded {path.name}.")
    shows(page, "remarks", re.compile("The documents that rows name are taken from .*/leases"))
    expect(field(page, "dataset")).to_have_value(re.compile(r"^[^\n]+/questions.csv$"))
    fill(page, model=model_folder)
    click(page, "Check")
    shows(page, "report", "<i>Signed in 2024.")


def test_page_images_show_in_the_sample_and_in_the_chat(page, vision_folder, tmp_path):
    def expect_images(place, names):
        figures = page.locator(place).last.locator(".thumbnails figure")
        expect(figures).to_have_text(names)
        assert figures.locator("img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0

    (folder := tmp_path / "scans").mkdir()
    scan = write_scan(folder / "<b>lease.pdf", *range(5))
    (folder / "questions.csv").write_text(f"File name,Question,Answer\n{scan.name},Who?,Ann.\n")
    pages = [re.compile(f"<b>lease.pdf, page {number}$") for number in range(1, 5)]
    options = {"model": vision_folder("smolvlm"), "read_pdf": "pages", "max_pixels": 4096, "max_steps": 1}
    load(page, options, tmp_path)
    upload(page, "Upload a folder of documents and questions", folder)
    shows(page, "train-message", "Uploaded scans.")
    click(page, "Check")
    shows(page, "report", "Images in this row: 5.")
    expect_images("#report", pages)

    checkpoint = longspan.sft(**options, dataset=folder, output_dir=tmp_path / "out", report_to="none").checkpoint
    try_checkpoint(page, checkpoint)
    fill(page, document=scan, max_new_tokens=4)
    ask(page, "Who?")
    shows(page, "chat", "Tokens read")
    expect_images("#chat article", pages)
    write_images(tmp_path, 2)
    upload(page, "Upload a document", sorted(tmp_path.glob("*.png")))
    expect(field(page, "document")).to_have_value(re.compile("uploads/"))
    ask(page, "And here?")
    expect(page.locator("#chat article")).to_contain_text(["Tokens read"] * 2)
    expect_images("#chat article", [re.compile("0.png$"), re.compile("1.png$")])


def test_grpo_runs_with_the_users_reward_and_shows_its_rewards_and_replies(page, server, options, tmp_path):
    (tmp_path / "mine.py").write_text("def long(completions, **_):\n    return [len(x) for x in map(str, completions)]")
    small = {"num_generations": 2, "max_completion_length": 8, "max_steps": 2}
    load(page, options | small | {"dataset": write_jsonl(tmp_path / "questions.jsonl", QUESTIONS)}, tmp_path)
    expect(field(page, "reward_funcs")).to_be_hidden()
    choose(page, "rlhf_type", "grpo: rewards for its replies")
    field(page, "reward_funcs").press_sequentially("f1")
    expect(command(page)).to_have_value(re.compile("^longspan rlhf .*--reward_funcs f1 "))
    expect(field(page, "reward_funcs")).to_be_focused()
    fill(page, reward_funcs=f"{tmp_path}/mine.py:long")
    shows(page, "remarks", "These settings run Python code on the server.")
    click(page, "Check")
    shows(page, "report", "the model samples its own replies in place of the marked part")
    click(page, "Start training")
    shows(page, "status", "Finished.")
    expect(captions(page)).to_contain_text(["Reward", "Loss", "KL divergence", "Tokens in a sampled reply"])
    expect(page.locator("#runs label")).to_contain_text(re.compile("reward [0-9]"))

    replies = latest(server.runs.all()[0].events(), "replies")
    shows(page, "replies", "Replies sampled in step 2")
    expect(page.locator("#replies .question")).to_contain_text([HOSTILE])
    expect(page.locator("#replies small b")).to_have_text([f"{reply['reward']:.4g}" for reply in replies])
    expect(page.locator("#replies").locator("img, script")).to_have_count(0)
    in_chinese(page)
    shows(page, "replies", "第 2 步采样的回答")


def test_distillation_asks_for_its_teacher_and_shows_the_students_replies(page, server, options, train, tmp_path):
    load(page, options | {"lmbda": 1, "max_completion_length": 8, "max_steps": 1}, tmp_path)
    choose(page, "rlhf_type", "gkd: distillation")
    fill(page, teacher_model=train(tuner_type="full"))
    click(page, "Start training")
    shows(page, "status", "Finished.")
    shows(page, "settings", "--teacher_model")
    expect(captions(page).first).to_have_text("Loss")
    expect(page.locator("#replies .reply")).to_have_count(2)


def test_a_reward_model_is_trained_and_evaluated(page, options, tmp_path):
    load(page, options | {"dataset": write_jsonl(tmp_path / "pairs.jsonl", PAIRS)}, tmp_path)
    choose(page, "rlhf_type", "rm: a reward model")
    fill(page, split_dataset_ratio=0.25)
    click(page, "Start training")
    shows(page, "status", "Finished.")
    expect(captions(page)).to_contain_text(["Loss", "Reward accuracy", "Reward margin"])
    shows(page, "curves", "Reward accuracy (validation in orange)")
    click(page, "Evaluate it")
    click(page, "Evaluate")
    shows(page, "evaluation", re.compile(r"Results.*rows\s+2\s.*Saved in", re.DOTALL))


def test_a_classifier_is_checked_trained_and_asked(page, server, options, tmp_path):
    load(page, options | {"dataset": write_jsonl(tmp_path / "labelled.jsonl", LABELLED)}, tmp_path)
    choose(page, "rlhf_type", "seq_cls: a classifier")
    expect(command(page)).to_have_value(re.compile("^longspan sft .*--task_type seq_cls"))
    click(page, "Check")
    shows(page, "report", re.compile("It fits.*Its label: <b>lease", re.DOTALL))
    click(page, "Start training")
    shows(page, "status", "Finished.")
    expect(captions(page)).to_contain_text(["Loss", "Accuracy"])

    (document := tmp_path / "new.txt").write_text("Clause 9.")
    click(page, "Try it")
    fill(page, document=document)
    click(page, "Ask")
    wanted = longspan.infer(adapters=server.runs.all()[0].checkpoints()[0], file=document)
    expect(page.locator("#chat .reply")).to_have_text(wanted["label"])
    shows(page, "chat", re.compile(rf"<b>lease\s+{wanted['probabilities']['<b>lease']:.1%}"))


@pytest.mark.parametrize("tuner_type", ["lora", "full"])
def test_a_run_is_evaluated_on_its_held_out_rows_against_its_base_model(page, server, finished, tuner_type):
    open_run(page, run := finished(QUESTIONS, tuner_type=tuner_type))
    click(page, "Evaluate it")
    expect(field(page, "checkpoint")).to_have_value(str(run.checkpoints()[0]))
    click(page, "Evaluate")
    section = page.locator("#evaluation section").filter(has_text=str(run.checkpoints()[0]))
    expect(section).to_contain_text("There are too few rows or documents to tell the two models apart.")
    folder = max((server.folder / "ui/eval").iterdir())
    result = json.loads((folder / "eval.json").read_text())
    base = "base model" if tuner_type == "lora" else run.options["model"]
    assert (result["rows"], result["rows_trained_on"], result["compared"]["model"]) == (2, 0, base)

    report = section.frame_locator("iframe")
    expect(report.locator("table").first).to_contain_text(f"{result['compared']['loss']:.4f}")
    expect(report.locator(".question")).to_contain_text([HOSTILE] * 2)
    assert report.locator("img").first.evaluate("image => image.naturalWidth") > 100
    in_chinese(page)
    shows(page, "evaluation", "样本或文档太少")
    with page.expect_download() as download:
        section.get_by_role("button", name="下载报告").click()
    assert download.value.path().read_text() == (folder / "report.html").read_text()


def test_a_run_that_held_out_nothing_is_evaluated_on_uploaded_rows(page, train, tmp_path):
    try_checkpoint(page, checkpoint := train(), "Evaluate")
    click(page, "Evaluate")
    shows(page, "eval-message", "This run held out no rows.")
    upload(page, "Upload rows", write_jsonl(tmp_path / "new.jsonl", [{"ask": "Who?", "answer": "Ann."}]))
    expect(field(page, "eval-rows")).to_have_value(re.compile("new.jsonl"))
    unfold(page, "More options")
    fill(page, **{"eval-columns": '{"ask": "question"}'})
    click(page, "Evaluate")
    section = page.locator("#evaluation section").filter(has_text=str(checkpoint))
    expect(section.frame_locator("iframe").locator(".expected")).to_contain_text("Ann.")


def test_an_export_for_ollama_and_as_gguf_says_how_to_serve_it(page, finished, tmp_path):
    """A script stands in for llama.cpp's converter. tests/serving/test_programs.py runs the real one."""
    try_checkpoint(page, finished(QUESTIONS, tuner_type="lora").checkpoints()[0], "Export")
    fill(page, **{"export-folder": tmp_path / "out"}, llama_cpp_dir=tmp_path)
    page.get_by_label("Add a Modelfile for Ollama").check()
    choose(page, "to_gguf", "q8_0")
    click(page, "Export")
    shows(page, "exporting", "git clone")
    (tmp_path / "convert_hf_to_gguf.py").write_text(RECORDER)
    expect(button(page, "Export")).to_be_enabled()
    click(page, "Export")
    served = rf"llama-server --model {tmp_path}/out/model-q8_0.gguf .*\s+ollama create tuned --file {tmp_path}/out/"
    shows(page, "exporting", re.compile(served))
    assert (tmp_path / "out/Modelfile").read_text().startswith("FROM ./model-q8_0.gguf")
    in_chinese(page)
    shows(page, "exporting", "要部署它，请在终端中运行：")
