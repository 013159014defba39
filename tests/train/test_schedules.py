"""The learning rate schedule, AdamW's epsilon and --data_seed, tested through `sft`."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import get_scheduler

import longspan
from longspan.commands.cli import main
from tests.helpers import chat, flags, read_log, reference, rows_of, stock_model, write_jsonl


@pytest.mark.parametrize(
    ("schedule", "arguments", "warmup", "steps"),
    [
        ("cosine_with_min_lr", {"min_lr": 0.004}, 2, 2),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.3, "warmup_lr_rate": 0.5}, 0.4, 3),
        ("warmup_stable_decay", {"num_decay_steps": 3, "decay_type": "linear"}, 1, 1),
        ("polynomial", {"lr_end": 0.002, "power": 2.0}, 0, 0),
    ],
)
def test_rates_are_those_of_transformers(options, schedule, arguments, warmup, steps):
    options |= {"lr_scheduler_type": schedule, "lr_scheduler_kwargs": json.dumps(arguments), "warmup_steps": warmup}
    assert main(flags(options | {"max_steps": 6, "gradient_accumulation_steps": 1})) == 0
    rate = get_scheduler(schedule, torch.optim.SGD([torch.zeros(1)], 0.01), steps, 6, arguments).lr_lambdas[0]
    logged = [line["learning_rate"] for line in read_log(options["output_dir"])]
    assert logged == pytest.approx([0.01 * rate(step) for step in range(6)])


def test_phases_that_the_run_has_no_room_for(options, capsys):
    decay = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": '{"num_decay_steps": 5}'}
    assert main(flags(options | decay)) == 2
    assert "5 of decay, but the run has only 4" in capsys.readouterr().err
    assert main(flags(options | {"warmup_steps": 100, "max_steps": 1})) == 0
    assert "the learning rate never reaches its peak" in capsys.readouterr().out


def test_adam_epsilon_gives_adams_first_update(options):
    options |= {"tuner_type": "full", "max_steps": 1, "dataset_shuffle": False, "max_grad_norm": 0, "weight_decay": 0}
    assert main(flags(options | {"adam_epsilon": 0.05})) == 0
    _, gradients = reference(model := stock_model(options["model"]), rows_of(options)[:2])
    trained = dict(stock_model(options["output_dir"] / "checkpoint-1").named_parameters())
    for name, start in model.named_parameters():
        update = 0.01 * gradients[name] / (gradients[name].abs() + 0.05)
        torch.testing.assert_close(trained[name], start - update, atol=1e-6, rtol=0)


def test_bf16_trains_in_bfloat16(options):
    del options["torch_dtype"]
    assert main(flags(options | {"bf16": True, "tuner_type": "full", "max_steps": 1})) == 0
    weights = load_file(options["output_dir"] / "checkpoint-1/model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}


def test_data_seed_chooses_sample_split_and_order_and_seed_the_rest(options, tmp_path):
    write_jsonl(options["dataset"], [chat(f"Clause {index}?", f"{index**3} days.") for index in range(20)])
    options |= {"dataset": f"{options['dataset']}#12", "split_dataset_ratio": 0.25, "learning_rate": 0}

    def run(name, **seeds):  # with no updates, losses show the row order, and norms the adapter's start
        folder = longspan.sft(**options | seeds | {"output_dir": tmp_path / name}).output_dir
        log = read_log(folder)
        return [x["loss"] for x in log], read_log(folder, "eval_loss")[0]["eval_loss"], log[0]["grad_norm"]

    plain, other_start, other_rows = run("a", seed=1), run("b", seed=2, data_seed=1), run("c", seed=1, data_seed=2)
    assert [x == y for x, y in zip(plain, other_start, strict=True)] == [True, True, False]
    assert not any(x == y for x, y in zip(plain, other_rows, strict=True))
    with pytest.raises(longspan.Refused, match="--data_seed is 3"):
        longspan.sft(resume_from_checkpoint=tmp_path / "b/checkpoint-4", data_seed=3)
