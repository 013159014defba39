"""`longspan rlhf`, against a few lines of PyTorch on the stock model, and against TRL."""

import json
import shutil
from unittest import mock

import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid, sigmoid

import longspan
from longspan import Refused
from longspan.commands.cli import main
from longspan.train import reference as reference_module
from tests.engine.test_outputs import stock_logprobs
from tests.helpers import (
    assert_match,
    byte_tokenizer,
    chat,
    flags,
    gradients,
    random_ids,
    read_log,
    rows_of,
    stock_model,
    tiny_model,
    with_lora,
    write_jsonl,
)
from tests.helpers import reference as row_by_row
from tests.ranks import on_ranks

PAIRS = [
    {name: random_ids(length, seed=10 * number + length).tolist() for name, length in lengths.items()}
    for number, lengths in enumerate(
        {"prompt_ids": x, "chosen_ids": y, "rejected_ids": z} for x, y, z in ((50, 3, 6), (9, 7, 2), (70, 4, 5))
    )
]
DESCENT = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "weight_decay": 0, "max_steps": 1}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, model_folder):
    """Save a second model to serve as the reference, and an adapter whose weights are not zero."""
    folder = tmp_path_factory.mktemp("others")
    other = stock_model(model_folder)
    other.model.norm.weight.data *= 1.5
    other.save_pretrained(folder / "other")
    torch.manual_seed(0)
    with_lora(stock_model(model_folder), spread=0.05).save_pretrained(folder / "adapter")
    return folder


@pytest.fixture
def paired(options):
    write_jsonl(options["dataset"], PAIRS)
    return options | DESCENT | {"gradient_accumulation_steps": 3}


def tuned(paired, folders, tuner):
    """Return the options, and the policy and reference as stock models."""
    if tuner == "full":
        more = {"tuner_type": "full", "ref_model": folders / "other"}
        return paired | more, stock_model(paired["model"]), stock_model(folders / "other")
    policy = PeftModel.from_pretrained(stock_model(paired["model"]), folders / "adapter", is_trainable=True)
    return (
        paired | {"adapters": folders / "adapter", "ref_model": paired["model"]},
        policy,
        stock_model(paired["model"]),
    )


def logp(model, prompt, reply):
    return stock_logprobs(model, torch.tensor(prompt + reply), torch.tensor([-100] * len(prompt) + reply)).sum()


def plain_loss(policy, reference, kind, beta=0.1, loss_type="sigmoid", label_smoothing=0.0, **more):
    losses, nll = [], 0
    for prompt, *replies in (pair.values() for pair in PAIRS):
        good, bad = (logp(policy, prompt, reply) for reply in replies)
        nll, (many, few) = nll - good / sum(len(pair["chosen_ids"]) for pair in PAIRS), map(len, replies)
        if kind == "dpo":
            good, bad = (
                x - logp(reference, prompt, reply).detach() for x, reply in zip((good, bad), replies, strict=True)
            )
        if kind in ("orpo", "simpo") or loss_type == "ipo":
            good, bad = good / many, bad / few
        margin = 2 * (good - bad) - 1 if kind == "simpo" else beta * (good - bad)
        if kind == "orpo":
            losses.append(-beta * logsigmoid(good.exp().logit() - bad.exp().logit()))
        elif loss_type == "sigmoid":
            losses.append(-(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin))
        else:
            losses.append((good - bad - 1 / (2 * beta)) ** 2 if loss_type == "ipo" else (1 - margin).relu())
    return sum(losses) / len(PAIRS) + more.get("cpo_alpha", more.get("rpo_alpha", kind != "dpo")) * nll


def result_of(model, loss):
    loss.backward()
    return loss.item(), gradients(model)


def step_taken(options, policy):
    """With plain gradient descent at a rate of 1, the change in the weights is the gradient."""
    run = options["output_dir"]
    if options.get("tuner_type") == "full":
        after = stock_model(run / "checkpoint-1")
    else:
        after = PeftModel.from_pretrained(stock_model(options["model"]), run / "checkpoint-1")
    trained = ((name, x) for name, x in policy.named_parameters() if x.requires_grad)
    return read_log(run)[0]["loss"], {name: (x - after.get_parameter(name)).detach() for name, x in trained}


CASES = [
    ("dpo", {}),
    ("dpo", {"loss_type": "ipo", "beta": 0.5}),
    ("dpo", {"loss_type": "hinge", "beta": 0.3}),
    ("dpo", {"label_smoothing": 0.2, "rpo_alpha": 0.5}),
    ("orpo", {"beta": 0.7}),
    ("simpo", {"cpo_alpha": 0.0}),
    ("cpo", {}),
]


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize(("kind", "more"), CASES, ids=str)
def test_loss_and_gradients_are_those_of_plain_pytorch(paired, folders, tuner, kind, more):
    options, policy, reference = tuned(paired, folders, tuner)
    longspan.rlhf(**options | more | {"rlhf_type": kind})
    assert_match(step_taken(options, policy), result_of(policy, plain_loss(policy, reference, kind, **more)))


@pytest.mark.parametrize(
    "more",
    [
        {"share_prefix": False},
        {"engine": "stock", "tile_size": None},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1, "offload": "disk"},
    ],
    ids=str,
)
def test_however_the_pairs_are_run(paired, folders, more):
    options, policy, reference = tuned(paired, folders, "lora")
    longspan.rlhf(**options | more)
    assert_match(step_taken(options, policy), result_of(policy, plain_loss(policy, reference, "dpo")))


def _train(options):
    longspan.rlhf(**options)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("tuner", "layout"),
    [
        ("lora", {"sequence_parallel_size": 2}),
        ("full", {"shard": "full", "gradient_accumulation_steps": 2}),
        pytest.param("lora", {"shard": "full", "gradient_accumulation_steps": 2}, marks=pytest.mark.exhaustive),
        pytest.param("full", {"shard": "optimizer", "gradient_accumulation_steps": 2}, marks=pytest.mark.exhaustive),
        pytest.param("lora", {"tp_size": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_dpo_on_two_ranks(paired, folders, tmp_path, tuner, layout):
    options, policy, reference = tuned(paired, folders, tuner)
    on_ranks(2, _train, options | layout | {"dataset_cache_dir": tmp_path / "cache"})
    assert_match(step_taken(options, policy), result_of(policy, plain_loss(policy, reference, "dpo")))
    wanted = sum(logp(policy, pair["prompt_ids"], pair["chosen_ids"]).item() for pair in PAIRS) / 3
    assert read_log(options["output_dir"])[0]["logps/chosen"] == pytest.approx(wanted, abs=1e-4)


JUDGED = [
    (PAIRS[0]["prompt_ids"], PAIRS[0]["chosen_ids"], True),
    (PAIRS[1]["prompt_ids"], PAIRS[1]["rejected_ids"], False),
]


def judged(options):
    rows = [{"input_ids": x + y, "labels": [-100] * len(x) + y, "label": good} for x, y, good in JUDGED]
    write_jsonl(options["dataset"], rows)
    return options | {"rlhf_type": "kto", "desirable_weight": 1.5, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_kto_too(paired, folders, tuner):
    options, policy, reference = tuned(paired, folders, tuner)
    longspan.rlhf(**judged(options))
    (one, good, _), (other, bad, _) = JUDGED

    def ratio(prompt, reply):
        return logp(policy, prompt, reply) - logp(reference, prompt, reply).detach()

    kl = ((ratio(one, bad) + ratio(other, good)) / 2).clamp(min=0).item()
    loss = (1.5 * (1 - sigmoid(0.1 * (ratio(one, good) - kl))) + 1 - sigmoid(0.1 * (kl - ratio(other, bad)))) / 2
    assert_match(step_taken(options, policy), result_of(policy, loss))
    assert read_log(options["output_dir"])[0]["kl"] == pytest.approx(kl, abs=1e-4)
    assert kl or tuner == "lora"


def trl_step(kind, config, policy, rows, folder, reference=None, **settings):
    usual = {"per_device_train_batch_size": len(rows), "use_cpu": True, "bf16": False, "report_to": []}
    arguments = {"args": config(str(folder), **usual, gradient_checkpointing=False, **settings)}
    arguments |= {"ref_model": reference} if reference else {}
    trainer = kind(policy, train_dataset=Dataset.from_list(rows), processing_class=byte_tokenizer(), **arguments)
    batch = next(iter(trainer.get_train_dataloader()))
    return result_of(policy.train(), trainer.compute_loss(policy, batch)), trainer


TEXTS = [("The notice is ninety days. " * 3, "Ninety.", "Ten days."), ("Rent?", "4,200 a month.", "None.")]


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["full", pytest.param("lora", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("name", "more", "theirs"),
    [
        ("dpo", {"rpo_alpha": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        ("dpo", {"loss_type": "ipo"}, {"loss_type": "ipo"}),
        ("dpo", {"loss_type": "hinge"}, {"loss_type": "hinge"}),
        ("kto", {"undesirable_weight": 2.0}, {"undesirable_weight": 2.0}),
        ("cpo", {"label_smoothing": 0.1}, {"label_smoothing": 0.1}),
        ("simpo", {}, {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 1.0}),
        ("orpo", {}, {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:You are")
def test_loss_and_gradients_are_trls(paired, folders, tmp_path, tuner, name, more, theirs):
    from trl.experimental import cpo, orpo

    options, policy, reference = tuned(paired, folders, tuner)
    tokenizer, rows = byte_tokenizer(), [dict(zip(("prompt", "chosen", "rejected"), x, strict=True)) for x in TEXTS]
    ours = [
        {"prompt_ids": tokenizer(x).input_ids}
        | {
            key: [*tokenizer(text).input_ids[1:], tokenizer.eos_token_id]
            for key, text in (("chosen_ids", y), ("rejected_ids", z))
        }
        for x, y, z in TEXTS
    ]
    if name == "kto":
        sides = list(zip(("chosen", "rejected"), rows, ours, strict=True))
        rows = [{"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"} for side, row, _ in sides]
        ours = [
            {"input_ids": x["prompt_ids"] + x[f"{side}_ids"], "label": side == "chosen"}
            | {"labels": [-100] * len(x["prompt_ids"]) + x[f"{side}_ids"]}
            for side, _, x in sides
        ]
    write_jsonl(options["dataset"], ours)
    longspan.rlhf(**options | more | {"rlhf_type": name})
    ours = step_taken(options, policy)
    kinds = {"dpo": (trl.DPOTrainer, trl.DPOConfig), "kto": (trl.KTOTrainer, trl.KTOConfig)}
    kind = kinds.get(name) or (
        (orpo.ORPOTrainer, orpo.ORPOConfig) if name == "orpo" else (cpo.CPOTrainer, cpo.CPOConfig)
    )
    (loss, found), _ = trl_step(*kind, policy, rows, tmp_path / "trl", reference if name in kinds else None, **theirs)
    if name == "orpo":  # TRL's NLL term has the prompts too, and ms-swift's has not
        pairs = [json.loads(line) for line in options["dataset"].read_text().splitlines()]
        whole = [x["prompt_ids"] + x["chosen_ids"] for x in pairs]
        wanted = -sum(logp(policy, x["prompt_ids"], x["chosen_ids"]) for x in pairs) / sum(
            len(x["chosen_ids"]) for x in pairs
        )
        change, changes = result_of(
            policy, wanted + sum(logp(policy, x[:1], x[1:]) for x in whole) / sum(len(x) - 1 for x in whole)
        )
        loss, found = loss + change, {key: x + changes[key] for key, x in found.items()}
    assert_match(ours, (loss, found))


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_resumed_run_ends_alike_and_the_reference_scores_once(options, tmp_path, tuner):
    write_jsonl(options["dataset"], PAIRS)
    options |= {
        "tuner_type": tuner,
        "save_steps": 2,
        "val_dataset": options["dataset"],
        "dataset_cache_dir": tmp_path / "cache",
    }
    with mock.patch.object(reference_module, "load_model", wraps=reference_module.load_model) as built:
        run = longspan.rlhf(**options).output_dir
        (weights,), log = (run / "checkpoint-4").glob("*.safetensors"), read_log(run)
        wanted = load_file(weights)
        for builds in (1, 1, 2):  # with the cache, with the run's own copy of the scores, and with neither
            if builds == 2:
                shutil.rmtree(run / "inputs")
            shutil.rmtree(run / "checkpoint-4")
            longspan.rlhf(resume_from_checkpoint=run / "checkpoint-2")
            torch.testing.assert_close(load_file(weights), wanted, rtol=0, atol=0 if builds == 1 else 1e-5)
            assert built.call_count == builds
            shutil.rmtree(tmp_path / "cache")
    assert log[0]["loss"] == pytest.approx(0.6931, abs=1e-4)
    assert read_log(run, "eval_loss")[-1]["eval_rewards/accuracies"] == 1
    assert {f"rewards/{x}" for x in ("chosen", "rejected", "accuracies", "margins")} < log[0].keys()
    assert json.loads((run / "args.json").read_text())["lora_dropout"] == 0
    with pytest.raises(Refused, match="resume it with that command"):
        longspan.sft(resume_from_checkpoint=run / "checkpoint-2")


def test_a_reference_that_has_changed_is_refused(paired, folders, tmp_path):
    adapter = shutil.copytree(folders / "adapter", tmp_path / "adapter")
    options = paired | {"adapters": adapter, "ref_adapters": adapter, "dataset_cache_dir": tmp_path / "cache"}
    run = longspan.rlhf(**options)
    assert read_log(run.output_dir)[0]["loss"] == pytest.approx(0.6931, abs=1e-4)
    shutil.copy(run.checkpoint / "adapter_model.safetensors", adapter)
    (scores,) = (path for path in (tmp_path / "cache/references").iterdir() if not path.suffix)
    *whole, last = scores.read_bytes()
    shutil.rmtree(run.output_dir / "inputs")
    scores.write_bytes(bytes([*whole, last ^ 1, 0]))  # one record is damaged, and one cut short
    with pytest.raises(Refused, match="not the one that this run began with"):
        longspan.rlhf(resume_from_checkpoint=run.checkpoint, max_steps=2)


def test_the_models_own_dropout_is_off(paired, tmp_path):
    tiny_model("gpt2", vocab_size=260).save_pretrained(tmp_path / "gpt2")
    run = longspan.rlhf(**paired | {"model": tmp_path / "gpt2", "tuner_type": "full"})
    assert read_log(run.output_dir)[0]["rewards/margins"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("command", "more", "message"),
    [
        ("rlhf", "--rlhf_type ppo --kl_coef 8", "examples/grpo.py"),
        ("rlhf", "--rlhf_type orpo --loss_type ipo", "does not go with"),
        ("rlhf", "--loss_scale all", "cannot train on prompts"),
        ("rlhf", "--ref_adapters MODEL", "is a whole model. Give it as --ref_model"),
        ("sft", "--rlhf_type dpo", "use `longspan rlhf`"),
        ("sft", "", "for `longspan rlhf`"),
    ],
)
def test_what_is_refused(paired, capsys, command, more, message):
    assert main([command, *flags(paired)[1:], *more.replace("MODEL", str(paired["model"])).split()]) == 2
    assert message in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_data_plan_and_verify_know_it(options, capsys, kind):
    write_jsonl(options["dataset"], [{"prompt": "Clause. " * 20, "chosen": "Yes.", "rejected": "No."}])
    words = f"--model {options['model']} --rlhf_type {kind}".split()
    assert main(["data", *words, "--dataset", str(options["dataset"])]) == 0
    assert main(["plan", *words, "--dataset", str(options["dataset"])]) == 0
    assert main(["verify", *words, "--length", "160"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    wanted = [
        "rejected: " if kind == "dpo" else "undesirable: ",
        "⟦No.<|im_end|>⟧",
        "longspan rlhf --",
        f"two replies ({kind}, ",
    ]
    assert [each for each in wanted if each not in printed] == []


@pytest.mark.parametrize("more", [{}, {"packing": True, "max_length": 300}], ids=str)
def test_weights_on_rows_turns_and_tokens_in_sft(options, more):
    talk = chat("Clause. " * 9, "Yes.", "Sure?", "Quite.")
    talk["messages"][1]["loss_weight"], ids, of_tokens = 0.25, random_ids(6).tolist(), [1, 0.5, 0, 3, 1, 2]
    write_jsonl(
        options["dataset"],
        [talk | {"loss_weight": 2}, {"input_ids": ids, "loss_scale": of_tokens}, {"input_ids": ids[::-1]}],
    )
    options |= DESCENT | {"tuner_type": "full", "gradient_accumulation_steps": 3}
    longspan.sft(**options | more)

    model, tokenizer = stock_model(options["model"]), byte_tokenizer()

    def reply(count):
        prompt = tokenizer.apply_chat_template(talk["messages"][:count], add_generation_prompt=True, return_dict=False)
        return logp(model, prompt, tokenizer(talk["messages"][count]["content"] + "<|im_end|>").input_ids[1:])

    weighted = (stock_logprobs(model, torch.tensor(ids), torch.tensor(ids)) * torch.tensor(of_tokens[1:])).sum()
    loss = -(0.5 * reply(1) + 2 * reply(3) + weighted + logp(model, ids[-1:], ids[-2::-1])) / (5 + 7 + 4 + 5)
    assert_match(step_taken(options, model), result_of(model, loss))


def test_sft_goes_on_from_an_adapter_and_resumes_without_it(options, folders, tmp_path):
    adapter = shutil.copytree(folders / "adapter", tmp_path / "adapter")
    rows, base = rows_of(options), options.pop("model")
    options |= DESCENT | {"adapters": adapter, "gradient_accumulation_steps": 5}
    with pytest.raises(Refused, match=r"--lora_rank is 8, and the adapter .* has 4"):
        longspan.sft(**options, lora_rank=8)
    run = longspan.sft(**options)
    policy = PeftModel.from_pretrained(stock_model(base), adapter, is_trainable=True)
    assert_match(step_taken(options | {"model": base}, policy), row_by_row(policy, rows))
    shutil.rmtree(adapter)
    assert longspan.sft(resume_from_checkpoint=run.checkpoint, max_steps=2).checkpoint.name == "checkpoint-2"


def test_a_new_run_sees_the_model_and_its_prompts_as_its_adapter_did(options):
    settings = {"rope_scaling": "yarn", "max_model_len": 2048, "chat_template": "plain", "system": "Hi", "max_steps": 1}
    first = longspan.sft(**options | settings).checkpoint
    rows = [{"prompt": "Ask.", "chosen": "Yes.", "rejected": "No."}]
    second = longspan.rlhf(adapters=first, dataset=rows, max_steps=1, output_dir=options["output_dir"].with_name("dpo"))
    before, after = (json.loads((folder / "args.json").read_text()) for folder in (first, second.checkpoint))
    assert [name for name in settings if after[name] != before[name]] == ["chat_template"]
    assert (second.checkpoint / "chat_template.jinja").read_text() == (first / "chat_template.jinja").read_text()


def test_a_model_that_differs_in_a_few_weights_gets_scores_of_its_own(paired, tmp_path):
    longspan.rlhf(**paired)
    other = stock_model(paired["model"])
    other.model.embed_tokens.weight.data[8:] *= 1.5
    other.save_pretrained(tmp_path / "other")
    run = longspan.rlhf(**paired | {"model": tmp_path / "other", "output_dir": tmp_path / "second"})
    assert read_log(run.output_dir)[0]["rewards/chosen"] == pytest.approx(0, abs=1e-5)


def test_plan_and_the_run_check_the_reference(paired, tmp_path, capsys):
    tiny_model("llama", vocab_size=260, max_position_embeddings=64).save_pretrained(tmp_path / "short")
    with pytest.raises(Refused, match=r"--ref_model is made for 64.*--rope_scaling none"):
        longspan.rlhf(**paired, ref_model=tmp_path / "short")
    longspan.rlhf(**paired, ref_model=tmp_path / "short", rope_scaling="none")
    tiny_model("llama").save_pretrained(tmp_path / "small")
    assert main(["plan", *flags(paired | {"rlhf_type": "dpo", "ref_model": tmp_path / "small"})[1:]]) == 2
    assert "another vocabulary" in capsys.readouterr().err
