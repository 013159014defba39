"""Classifiers and reward models through the commands, against transformers and TRL on the stock model."""

import json

import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import longspan
from longspan import Refused
from tests.engine.test_classifier import MECHANISMS, as_classifier
from tests.families import family_model
from tests.helpers import assert_match, byte_tokenizer, chat, gradients, read_log, write_jsonl
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
DOCUMENT = "The tenant pays the rent on the first day. "
TEXTS = [DOCUMENT + end for end in ("Lease.", "Keep it secret.", "Lease again.<|im_end|>")] + ["A loan."]
KINDS = ["lease", "nda", "lease", "loan"]
PAIRS = [
    {name: chat(DOCUMENT + asked, reply)["messages"] for name, reply in (("chosen", good), ("rejected", bad))}
    | {"margin": margin}
    for asked, good, bad, margin in (("When?", "Day one.", "No.", 0.5), ("Who?", "The tenant.", "Nobody does.", 2.0))
]
# The data's labels, the same as transformers takes them, and the number of outputs.
PROBLEMS = {
    "single": (KINDS, torch.tensor([0, 2, 0, 1]), 3),
    "multiple": ([["a"], [], ["b", "a"], ["b"]], torch.tensor([[1.0, 0], [0, 0], [1, 1], [0, 1]]), 2),
    "regression": ([0.5, -1, 2, 0], torch.tensor([0.5, -1, 2, 0]), 1),
}
DESCENT = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "weight_decay": 0, "max_steps": 1}
DESCENT |= {"tuner_type": "full", "gradient_accumulation_steps": 4}


def labelled(options, labels=KINDS):
    write_jsonl(options["dataset"], [{"text": x, "label": y} for x, y in zip(TEXTS, labels, strict=True)])
    return options | {"task_type": "seq_cls"}


def saved(folder, family, size, **changes):
    """A classifier whose head is not zero, so that the layers get a gradient in the first step."""
    model, tokenizer = as_classifier(family_model(family, vocab_size=260), size), byte_tokenizer()
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    model.config.update(changes)
    for each in (model, tokenizer):
        each.save_pretrained(folder)
    return stock(folder)


def stock(folder, **more):
    return AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager", **more)


def assert_step(run, model, loss):
    """The run's one step of plain descent has the gradient of `loss`."""
    loss.backward()
    wanted, after = gradients(model), dict(stock(run / "checkpoint-1").named_parameters())
    found = {name: (x - after[name]).detach() for name, x in model.named_parameters() if name in wanted}
    assert_match((read_log(run)[0]["loss"], found), (loss.item(), wanted))


def classifier_case(options, tmp_path, family, problem):
    labels, numbers, size = PROBLEMS[problem]
    names = {"single": ["lease", "loan", "nda"], "multiple": ["a", "b"]}.get(problem, ["LABEL_0"])
    kind = {"single": "single_label_classification", "multiple": "multi_label_classification"}.get(problem, problem)
    model = saved(tmp_path / "start", family, size, id2label=dict(enumerate(names)), problem_type=kind)
    batch = byte_tokenizer()(TEXTS, padding=True, return_tensors="pt")
    loss = model(**batch, labels=numbers, use_cache=False).loss
    return labelled(options, labels) | DESCENT | {"model": tmp_path / "start"}, model, loss


def reward_case(options, tmp_path, family):
    model, write = saved(tmp_path / "start", family, 1), write_jsonl(options["dataset"], PAIRS)
    settings = trl.RewardConfig(str(tmp_path / "trl"), center_rewards_coefficient=0.1, use_cpu=True, bf16=False)
    trainer = trl.RewardTrainer(model, settings, None, Dataset.from_list(PAIRS), None, byte_tokenizer())
    loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    more = {"model": tmp_path / "start", "dataset": write, "rlhf_type": "rm", "center_rewards_coefficient": 0.1}
    return options | DESCENT | more, model, loss


@pytest.mark.parametrize(
    ("family", "problem", "more"),
    [
        *(("llama", problem, {}) for problem in PROBLEMS),
        pytest.param("llama", "single", {"engine": "stock", "per_device_train_batch_size": 2}, marks=exhaustive),
        *(pytest.param(family, "single", {}, marks=exhaustive) for family in MECHANISMS[1:]),
    ],
)
def test_a_classifiers_step_is_that_of_transformers(options, tmp_path, family, problem, more, device):
    options, model, loss = classifier_case(options, tmp_path, family, problem)
    assert_step(longspan.sft(**options | more).output_dir, model, loss)


@pytest.mark.parametrize("family", ["llama", *(pytest.param(x, marks=exhaustive) for x in MECHANISMS[1:])])
def test_a_reward_models_step_is_that_of_trl(options, tmp_path, family, device):
    options, model, loss = reward_case(options, tmp_path, family)
    assert_step(run := longspan.rlhf(**options).output_dir, model, loss)
    assert read_log(run)[0]["computed_share"] < 0.6


def _train(options):
    (longspan.rlhf if "rlhf_type" in options else longspan.sft)(**options)


@exhaustive
@pytest.mark.ranks
@pytest.mark.parametrize("is_reward", [False, True])
@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", {}), ("llama", {"shard": "full"}), ("llama", {"tp_size": 2})]
    + [(family, {"sequence_parallel_size": 2}) for family in ("llama", "gpt_oss", "qwen3_5", "qwen4_text")],
)
def test_on_two_ranks(options, tmp_path, family, layout, is_reward):
    case = reward_case(options, tmp_path, family) if is_reward else classifier_case(options, tmp_path, family, "single")
    on_ranks(2, _train, case[0] | layout)
    assert_step(options["output_dir"], *case[1:])


@pytest.mark.parametrize(
    "more",
    [
        {},
        pytest.param({"tuner_type": "full"}, marks=exhaustive),
        pytest.param({"tuner_type": "qlora"}, marks=exhaustive),
    ],
)
def test_a_new_classifier_from_the_data_to_a_pipeline(options, tmp_path, more, device):
    options = labelled(options) | {"val_dataset": tmp_path / "val.jsonl", "save_steps": 2} | more
    texts = [f"{text} More." for text in TEXTS]
    write_jsonl(options["val_dataset"], [{"text": x, "label": y} for x, y in zip(texts, KINDS, strict=True)])
    last = longspan.sft(**options).checkpoint
    again = longspan.sft(
        resume_from_checkpoint=last.with_name("checkpoint-2"), output_dir=tmp_path / "again"
    ).checkpoint
    ours, theirs = (load_file(next(x.glob("*.safetensors"))) for x in (last, again))
    assert all(torch.equal(x, theirs[name]) for name, x in ours.items())
    assert [x.any() for name, x in ours.items() if "score" in name] == [True]

    served = pipeline("text-classification", str(longspan.export(adapters=last)), top_k=None, device="cpu")
    wanted = [{x["label"]: x["score"] for x in each} for each in served(texts, batch_size=4)]
    result = longspan.evaluate(adapters=last, output_dir=tmp_path / "eval", torch_dtype="float32")
    assert [row["probabilities"] for row in result["by_row"]] == [pytest.approx(x, abs=1e-4) for x in wanted]
    logged = read_log(last.parent, "eval_loss")[-1]
    assert (result["loss"], result["accuracy"]) == pytest.approx((logged["eval_loss"], logged["eval_accuracy"]), 1e-4)
    asked = longspan.infer(adapters=last, prompt=texts[1], torch_dtype="float32")
    assert asked["probabilities"] == pytest.approx(wanted[1], abs=1e-4)
    with pytest.raises(Refused, match="writes no replies"):
        longspan.load(adapters=last)
    options |= {"output_dir": tmp_path / "further"}
    with pytest.raises(Refused, match="which this run does not train"):
        longspan.sft(
            **options | {"task_type": "causal_lm", "model" if more.get("tuner_type") == "full" else "adapters": last}
        )


def test_a_new_reward_model_scores_as_peft_loads_it(options, tmp_path):
    write_jsonl(options["dataset"], PAIRS)
    last = longspan.rlhf(**options | {"rlhf_type": "rm", "max_steps": 2}).checkpoint
    tokenizer = AutoTokenizer.from_pretrained(last)
    model = PeftModel.from_pretrained(stock(options["model"], num_labels=1, pad_token_id=tokenizer.pad_token_id), last)
    sides = [pair[side] for pair in PAIRS for side in ("chosen", "rejected")]
    rows = tokenizer.apply_chat_template(sides, return_dict=False)
    wanted = [model(torch.tensor([row])).logits.item() for row in rows]
    assert wanted[0] > wanted[1]

    data = write_jsonl(tmp_path / "ask.jsonl", [{"messages": sides[3]}, PAIRS[0]])
    longspan.infer(adapters=last, val_dataset=data, result_path=tmp_path / "scores.jsonl", torch_dtype="float32")
    one, two = map(json.loads, (tmp_path / "scores.jsonl").read_text().splitlines())
    assert [one["reward"], two["chosen"], two["rejected"]] == pytest.approx([wanted[3], *wanted[:2]], abs=1e-4)
    result = longspan.evaluate(adapters=last, val_dataset=options["dataset"], output_dir=tmp_path / "eval")
    assert result["rewards/margins"] == pytest.approx((sum(wanted[:4:2]) - sum(wanted[1:4:2])) / 2, abs=1e-4)


def test_grpo_is_rewarded_with_the_stock_reward_models_scores(options, tmp_path, device):
    write_jsonl(options["dataset"], PAIRS)
    last = longspan.rlhf(**options | {"rlhf_type": "rm", "max_steps": 2}).checkpoint
    asked = [{"role": "user", "content": DOCUMENT}]
    options |= {"dataset": [{"messages": asked}], "output_dir": tmp_path / "grpo", "rlhf_type": "grpo", "max_steps": 1}
    options |= {
        "num_generations": 4,
        "gradient_accumulation_steps": 4,
        "max_completion_length": 3,
        "log_completions": True,
    }
    with pytest.raises(Refused, match="does not give one score"):
        longspan.rlhf(**options, reward_model=options["model"])
    run = longspan.rlhf(**options, reward_model=last.parent, reward_funcs="format", reward_weights=[1, 2])

    tokenizer = AutoTokenizer.from_pretrained(last)
    base = stock(options["model"], num_labels=1, pad_token_id=tokenizer.pad_token_id)
    model = PeftModel.from_pretrained(base, last, torch_device="cpu")
    lines = list(map(json.loads, (run.output_dir / "completions.jsonl").read_text().splitlines()))
    assert len({line["reward"] for line in lines}) > 1
    for line in lines:
        ids = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": line["completion"]}]).input_ids
        assert line["reward"] == pytest.approx(2 * model(torch.tensor([ids])).logits.item(), abs=1e-4)


def dumped(options, records, **more):
    write_jsonl(options["dataset"], records)
    path = options["dataset"].with_name("dump.jsonl")
    longspan.data(model=options["model"], dataset=options["dataset"], task_type="seq_cls", dump=path, **more)
    return [
        (byte_tokenizer().decode(x["input_ids"]), x["label"]) for x in map(json.loads, path.read_text().splitlines())
    ]


def test_what_a_classifier_reads(options):
    records = [{"contract": "A lease.", "kind": 10}, {"contract": "A very long loan.", "kind": "9"}]
    cut = {"max_length": 9, "truncation_strategy": "right", "columns": {"kind": "label"}}
    assert dumped(options, records, **cut) == [("<s>A lease.", "10"), ("<s>A very l", "9")]
    records = [
        {"text": "Hi", "label": True},
        {"context": "A", "question": "B?", "label": 0},
        chat("C", "D") | {"label": 0},
    ]
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    wanted = [(turn.format("Hi"), "true"), (turn.format("A\n\nB?"), "0"), (turn.format("C") + "D<|im_end|>\n", "0")]
    assert dumped(options, records) == wanted


@pytest.mark.parametrize(
    ("labels", "more", "message"),
    [
        (["a", "a"], {}, "nothing to learn"),
        (["a", "b", None], {}, "line 3 has no `label`"),
        (["nda", "NDA"], {}, "differ only in case"),
        (["a", "b", "c"], {"num_labels": 2}, "the data has the 3 classes"),
        (["lease", "laon"], {"class_names": ["lease", "loan"]}, "not among the model's classes"),
        ([[0, 1, 0], [1, 0, 0]], {}, "not a 0 or 1 for each"),
        ([[0, 1], [1, 0]], {}, "a list of a 0 and a 1"),
        ([0.5, "nan"], {"problem_type": "regression"}, "regression needs 1 number"),
        (range(100, 130), {}, "--problem_type regression"),
        (["1.1", "2.3", 1.1, 2.3], {}, "1.1, 2.3 may be classes, such as clause numbers"),
        (["a", "b"], {"rlhf_type": "dpo"}, "trains a language model"),
        (["a", "b"], {"packing": True}, "not packed"),
    ],
)
def test_misleading_labels_are_refused(options, labels, more, message):
    with pytest.raises(Refused, match=message):
        dumped(options, [{"text": f"Row {at}", "label": label} for at, label in enumerate(labels)], **more)


@exhaustive
def test_plan_and_verify(options):
    assert longspan.plan(**labelled(options))["fits"]
    for task in ({"task_type": "seq_cls"}, {"rlhf_type": "rm"}):
        assert longspan.verify(model=options["model"], length=64, tile_size=16, **task)["matches"]
