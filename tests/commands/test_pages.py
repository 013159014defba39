"""The commands on rows with images. The reference is the stock model, on the stock processor's output."""

import json
import shutil
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import longspan
from longspan.commands import plan
from longspan.dataset.visuals.vision import Vision
from longspan.engine.planner.choose import Planner
from longspan.train.loop import Loop
from longspan.utils.errors import Failed, Refused
from tests.helpers import CHATML, read_log, write_jsonl
from tests.pictures import FAMILIES, needs_torchvision, noise, stock_inputs, write_images, write_scan, write_video

# The first two rows have the same tokens. The last has only text.
ROWS = [([0, 1], "Who?", "Ann."), ([2, 1], "Who?", "Ann."), ([0, 1], "Why not?", "Rain."), ([], "When?", "Now.")]
EACH_FAMILY = [FAMILIES[0], *(pytest.param(*x.values, marks=[*x.marks, pytest.mark.exhaustive]) for x in FAMILIES[1:])]
UNFROZEN = {"freeze_vit": False, "freeze_aligner": False}
ONE_STEP = {"tuner_type": "full", "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "weight_decay": 0}
ONE_STEP |= {"max_steps": 1, "gradient_accumulation_steps": 4}


@pytest.fixture
def options(vision_folder, tmp_path):
    write_images(tmp_path)
    rows = [{"images": [f"{seed}.png" for seed in seeds], "question": x, "answer": y} for seeds, x, y in ROWS]
    return {
        "model": vision_folder("smolvlm"),
        "dataset": write_jsonl(tmp_path / "rows.jsonl", rows),
        "output_dir": tmp_path / "run",
        "add_version": False,
        "torch_dtype": "float32",
        "tile_size": 32,
        "max_steps": 2,
        "learning_rate": 0.02,
        "logging_steps": 1,
        "report_to": "none",
    }


def images(seeds):
    return [noise(seed, 16 - 8 * (seed % 2)) for seed in seeds]


def stock(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    return model, AutoProcessor.from_pretrained(folder)


def logprobs(model, processor, seeds, question, answer):
    """The stock model's log-probability of each token of the answer, and of the token that ends it."""
    inputs = stock_inputs(processor, [[*images(seeds), question], [answer]])
    reply = slice(-len(answer) - 2, -1)
    logits = model(**inputs, use_cache=False).logits[0].roll(1, 0)
    return logits[reply].log_softmax(1).gather(1, inputs["input_ids"][0, reply, None])[:, 0]


def stock_reply(model, processor, *content):
    inputs = stock_inputs(processor, [content], add_generation_prompt=True)
    found = model.generate(**inputs, max_new_tokens=6, do_sample=False)
    return processor.decode(found[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def assert_took_the_stock_step(checkpoint, folder, is_trained):
    """After one step of plain SGD at rate 1, each weight has moved by its gradient."""
    model, processor = stock(folder)
    (-torch.cat([logprobs(model, processor, *row) for row in ROWS]).mean()).backward()
    after, whole = (
        dict(stock(checkpoint)[0].named_parameters()),
        torch.nn.utils.get_total_norm([x.grad for x in model.parameters() if x.grad is not None]),
    )
    for name, x in model.named_parameters():
        wanted = x.grad if is_trained(name) and x.grad is not None else torch.zeros_like(x)
        assert (x - after[name] - wanted).norm() <= 1e-4 * wanted.norm() + 1e-6 * whole, name


@pytest.mark.slow
@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_step_on_shared_pages_beside_text_has_the_stock_gradients(options, vision_folder, family):
    found = longspan.sft(**options | ONE_STEP | UNFROZEN | {"model": (folder := vision_folder(family))})
    assert_took_the_stock_step(found.checkpoint, folder, lambda _: True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags",
    [
        {"packing": True, "max_length": 300},
        {"engine": "stock"},
        {"share_prefix": False, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1},
        pytest.param({"sequence_parallel_size": 2}, marks=pytest.mark.ranks),
        pytest.param({"tp_size": 2}, marks=pytest.mark.ranks),
        pytest.param({"ranks": 2, "gradient_accumulation_steps": 2}, marks=pytest.mark.ranks),
        pytest.param({"ranks": 2, "gradient_accumulation_steps": 2, "shard": "full"}, marks=pytest.mark.ranks),
    ],
    ids=str,
)
def test_the_step_is_the_same_however_it_is_divided(options, flags, monkeypatch):
    if ranks := (flags := dict(flags)).pop("ranks", None):
        monkeypatch.setenv("NPROC_PER_NODE", str(ranks))
    found = longspan.sft(**options | ONE_STEP | {"freeze_aligner": False} | flags)
    assert_took_the_stock_step(found.checkpoint, options["model"], lambda name: "vision_model" not in name)


@pytest.mark.slow
@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_trained_tower_is_saved_resumed_merged_and_answers_as_in_stock_transformers(
    options, vision_folder, tmp_path, family
):
    options |= UNFROZEN | {"model": vision_folder(family), "save_steps": 1}
    if family == "gemma3":  # whose aligner has no linear layer for LoRA
        options["modules_to_save"] = "multi_modal_projector"
    whole = longspan.sft(**options).checkpoint
    weights = load_file(whole / "adapter_model.safetensors")
    assert any(x.any() for name, x in weights.items() if "lora_B" in name and ("vis" in name))
    again = longspan.sft(resume_from_checkpoint=whole.with_name("checkpoint-1"), output_dir=tmp_path / "again")
    assert all(map(torch.equal, load_file(again.checkpoint / "adapter_model.safetensors").values(), weights.values()))

    merged, processor = stock(longspan.export(adapters=whole, output_dir=tmp_path / "export"))
    adapted = PeftModel.from_pretrained(stock(options["model"])[0], whole).eval()
    assert torch.allclose(*(logprobs(x, processor, *ROWS[0]) for x in (merged, adapted)), atol=1e-3)
    wanted = [stock_reply(merged, processor, *images(seeds), question) for seeds, question, _ in ROWS[:3]]
    with longspan.load(adapters=whole, max_new_tokens=6, temperature=0) as model:
        found = [
            model.ask(x, file=[tmp_path / f"{seed}.png" for seed in seeds]) for seeds, x, _ in (*ROWS[:3], ROWS[0])
        ]
    assert [each.response for each in found[:3]] == wanted
    assert found[1].reused_tokens < 20 < found[3].reused_tokens
    with pytest.raises(Refused, match="tuned on images"):
        longspan.export(adapters=whole, to_ollama=True)


@pytest.mark.exhaustive
def test_a_checkpoint_and_its_export_remember_how_pages_were_shown(options, tmp_path):
    rows = [
        {"file": write_scan(tmp_path / f"{x}.pdf", x, 9).name, "question": "Who?", "answer": "Ann."} for x in range(4)
    ]
    options |= {"dataset": write_jsonl(tmp_path / "scans.jsonl", rows), "split_dataset_ratio": 0.5, "max_steps": 1}
    checkpoint = longspan.sft(**options, read_pdf="pages", max_pixels=1024).checkpoint
    assert not any(
        "vision" in name or "connector" in name for name in load_file(checkpoint / "adapter_model.safetensors")
    )
    found = longspan.evaluate(adapters=checkpoint, compare="stock", max_new_tokens=3, output_dir=tmp_path / "eval")
    assert found["loss"] == pytest.approx(read_log(tmp_path / "run", "eval_loss")[-1]["eval_loss"], abs=1e-4)
    ours, theirs = (x["answers"]["replies"] for x in (found, found["compared"]))
    assert [(x["question"], x["document"]) for x in ours] == [("Who?", 0), ("Who?", 1)]
    assert [x["response"] for x in ours] == [x["response"] for x in theirs]
    with longspan.load(longspan.export(adapters=checkpoint)) as model:
        assert [page["name"] for page in model.pages(tmp_path / "0.pdf")] == ["0.pdf, page 1", "0.pdf, page 2"]
        assert model.trained.options.max_pixels == 1024


@pytest.mark.exhaustive
def test_a_full_checkpoints_processor_shrinks_images_as_training_did_and_the_run_resumes(options, tmp_path):
    options |= {"tuner_type": "full", "max_pixels": 1024, "save_steps": 1}
    with mock.patch.object(Vision, "size", return_value={"longest_edge": 16}):
        whole = longspan.sft(**options).checkpoint
        again = longspan.sft(resume_from_checkpoint=whole.with_name("checkpoint-1"), output_dir=tmp_path / "again")
    sizes = [stock(x)[1].image_processor.size["longest_edge"] for x in (options["model"], whole, again.checkpoint)]
    assert sizes[0] > sizes[1] == sizes[2] == 16
    assert (again.checkpoint / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


@pytest.mark.exhaustive
def test_a_step_that_runs_out_of_memory_is_planned_again_with_its_images(options):
    failing = mock.patch.object(Loop, "_call", side_effect=lambda *_: bytearray(2**60))
    with failing, mock.patch.object(Planner, "more_frugal", return_value=None) as asked, pytest.raises(Failed):
        longspan.sft(**options, dataset_shuffle=False)
    assert asked.call_args.args[0].visuals.largest == 55


@pytest.mark.slow
def test_the_export_of_a_run_on_text_keeps_a_template_that_only_the_processor_has(options, tmp_path):
    base = shutil.copytree(options["model"], tmp_path / "base")
    of_images = (base / "chat_template.jinja").read_text()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": of_images}))
    (base / "chat_template.jinja").write_text(CHATML)
    text = write_jsonl(tmp_path / "text.jsonl", [{"question": "When?", "answer": "Now."}])
    checkpoint = longspan.sft(
        **options | {"model": base, "dataset": text, "max_steps": 1}, system="Be terse."
    ).checkpoint
    export = longspan.export(adapters=checkpoint)
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who?"}]}]
    prompt = AutoProcessor.from_pretrained(export).apply_chat_template(asked)
    assert prompt == "<|im_start|>system\nBe terse.<|im_end|>\n<|im_start|>user\n<image>Who?<|im_end|>\n"
    assert "terse" not in longspan.data(model=export, dataset=options["dataset"], system="")["samples"][0]["text"]
    assert not (
        longspan.export(adapters=checkpoint, use_chat_template=False, output_dir=tmp_path / "plain")
        / "chat_template.json"
    ).exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [{}, UNFROZEN], ids=str)
def test_qlora_on_images_has_the_stock_losses_and_exports_what_it_trained(options, tmp_path, flags):
    options |= flags | {"quant_bits": 4, "lora_dropout": 0, "gradient_accumulation_steps": 4}
    losses = []
    for engine in ("stock", "tiled"):
        checkpoint = longspan.sft(**options | {"output_dir": tmp_path / engine}, engine=engine).checkpoint
        losses.append([x["loss"] for x in read_log(tmp_path / engine)])
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)
    found = longspan.infer(adapters=checkpoint, file=tmp_path / "0.png", prompt="Who?", max_new_tokens=6, temperature=0)
    assert found["response"] == stock_reply(*stock(longspan.export(adapters=checkpoint)), noise(0), "Who?")


@pytest.mark.exhaustive
@pytest.mark.hub
def test_the_export_of_smolvlm_keeps_max_pixels(tmp_path):
    write_images(tmp_path, 1)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"image": "0.png", "question": "Who?", "answer": "Ann."}])
    flags = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "dataset": rows, "max_pixels": 512 * 512}
    longspan.sft(**flags, max_steps=1, output_dir=tmp_path / "run", report_to="none")
    processor = AutoProcessor.from_pretrained(longspan.export(adapters=tmp_path / "run"))
    ids = stock_inputs(processor, [[noise(0), "Who?"], ["Ann."]])["input_ids"]
    assert longspan.data(**flags)["longest"] == ids.shape[1] < 100


@pytest.mark.exhaustive
def test_infer_answers_a_data_set_and_a_folder_of_pages_in_page_order(options, tmp_path):
    model, processor = stock(options["model"])
    usual = {"model": options["model"], "max_new_tokens": 6, "temperature": 0}
    longspan.infer(**usual, val_dataset=options["dataset"], result_path=(path := tmp_path / "replies.jsonl"))
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert [x["response"] for x in lines] == [stock_reply(model, processor, *images(x), y) for x, y, _ in ROWS]
    assert lines[0]["messages"] == [{"role": "user", "content": "<image><image>Who?"}]
    (folder := tmp_path / "pages").mkdir()
    for number, image in zip((2, 10), images([0, 1]), strict=True):
        image.save(folder / f"page{number}.png")
    assert longspan.infer(**usual, file=folder, prompt="Who?")["response"] == lines[0]["response"]


@pytest.mark.exhaustive
def test_preferences_compare_replies_under_each_rows_own_images(options, tmp_path):
    rows = [{"images": [f"{x}.png"], "prompt": "Who?", "chosen": "Ann.", "rejected": "Bob."} for x in (0, 2)]
    options |= {
        "dataset": write_jsonl(tmp_path / "pairs.jsonl", rows),
        "gradient_accumulation_steps": 2,
        "max_steps": 1,
    }
    model, processor = stock(options["model"])
    wanted = [
        sum(logprobs(model, processor, [x], "Who?", y).sum().item() for x in (0, 2)) / 2 for y in ("Ann.", "Bob.")
    ]
    for kind in ("dpo", "kto", "orpo", "simpo", "cpo"):
        size = {"gradient_accumulation_steps": 4} if kind == "kto" else {}
        longspan.rlhf(**options | size | {"output_dir": tmp_path / kind}, rlhf_type=kind)
        (line,) = read_log(tmp_path / kind)
        assert [line["logps/chosen"], line["logps/rejected"]] == pytest.approx(wanted, abs=1e-3)
        assert line.get("rewards/chosen") == pytest.approx(0, abs=1e-4) or kind not in ("dpo", "kto")


@pytest.mark.exhaustive
def test_grpo_samples_from_each_rows_own_images(options, tmp_path):
    seen = {}

    def reward(prompts, completions, **_):
        seen[len(seen)] = prompts[0], completions[0][0]["content"]
        return list(range(len(prompts)))

    flags = {"num_generations": 2, "max_completion_length": 6, "top_k": 1, "gradient_accumulation_steps": 8}
    longspan.rlhf(
        **options | flags | {"max_steps": 1, "dataset_shuffle": False}, rlhf_type="grpo", reward_funcs=[reward]
    )
    model, processor = stock(options["model"])
    assert [reply for _, reply in seen.values()] == [stock_reply(model, processor, *images(x), y) for x, y, _ in ROWS]
    assert seen[0][0] == [{"role": "user", "content": "<image><image>Who?"}]


@pytest.mark.exhaustive
@needs_torchvision
def test_a_video_is_trained_on_and_asked_about(options, vision_folder, tmp_path):
    rows = [{"video": write_video(tmp_path / "clip.mp4").name, "question": "Who?", "answer": "Ann."}]
    options |= {"model": vision_folder("qwen2_5_vl"), "dataset": write_jsonl(tmp_path / "clips.jsonl", rows)}
    losses = []
    for engine in ("stock", "tiled"):
        checkpoint = longspan.sft(
            **options | {"output_dir": tmp_path / engine}, engine=engine, lora_dropout=0
        ).checkpoint
        asked = {"file": tmp_path / "clip.mp4", "prompt": "Who?", "max_new_tokens": 4, "engine": engine}
        losses.append(
            ([x["loss"] for x in read_log(tmp_path / engine)], longspan.infer(adapters=checkpoint, **asked)["response"])
        )
    assert losses[1] == (pytest.approx(losses[0][0], abs=1e-3), losses[0][1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [UNFROZEN, {"rlhf_type": "dpo"}, {"rlhf_type": "kto"}], ids=str)
def test_verify_checks_images_too(options, flags, capsys):
    assert longspan.verify(model=options["model"], length=64, **flags)["matches"]
    assert "two random images" in capsys.readouterr().out


@pytest.mark.cuda
def test_images_are_trained_on_and_asked_about_on_a_gpu(options, tmp_path):
    checkpoint = longspan.sft(**options | ONE_STEP | UNFROZEN).checkpoint
    assert_took_the_stock_step(checkpoint, options["model"], lambda _: True)
    asked = {"file": tmp_path / "0.png", "prompt": "Who?", "max_new_tokens": 6, "torch_dtype": "float32"}
    found = {longspan.infer(model=options["model"], engine=x, **asked)["response"] for x in ("tiled", "stock")}
    assert found == {stock_reply(*stock(options["model"]), noise(0), "Who?")}


@pytest.mark.exhaustive
def test_plan_counts_the_tower(options, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"question": "When? " * 20, "answer": "Now."}])
    with mock.patch.object(plan, "Estimator", side_effect=plan.Estimator) as made:
        assert all(longspan.plan(model=options["model"], dataset=x)["fits"] for x in (options["dataset"], text))
    assert [call.kwargs["visuals"].largest for call in made.call_args_list] == [55, 0]


def test_a_tower_is_not_unfrozen_in_vain(options, model_folder, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"question": "When?", "answer": "Now."}])
    cases = [({"dataset": text}, "no row has an image"), ({"model": model_folder}, "no such part")]
    for flags, said in [*cases, ({"target_modules": "gate_proj"}, "adapter leaves that part out")]:
        with pytest.raises(Refused, match=said):
            longspan.sft(**options | flags, freeze_vit=False)
