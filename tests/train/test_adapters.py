"""`sft --adapters`: training an existing adapter further, on other data."""

import pytest
from peft import PeftModel

import longspan
from longspan.commands.cli import main
from tests.helpers import chat, flags, read_log, reference, rows_of, stock_model, with_lora, write_jsonl


@pytest.fixture
def other(options, tmp_path):
    """Options for one step on new rows. They name no model, so the adapter's own base model is used."""
    rows = write_jsonl(tmp_path / "new.jsonl", [chat("Who pays?", "The tenant."), chat("When?", "In 10 days.")])
    changes = {"dataset": rows, "output_dir": tmp_path / "second", "max_steps": 1, "lora_dropout": 0}
    return {name: value for name, value in options.items() if name != "model"} | changes


def test_a_continued_adapter_starts_at_the_first_ones_loss(options, other, capsys):
    first = longspan.sft(**options | {"val_dataset": other["dataset"], "lora_rank": 3, "eval_on_start": True})
    before, after = (line["eval_loss"] for line in read_log(first.output_dir, "eval_loss"))
    assert abs(after - before) > 0.05
    assert main(flags(other | {"adapters": first.output_dir})) == 0
    assert f"note: Using {first.checkpoint}, the run's best checkpoint" in capsys.readouterr().out
    assert read_log(other["output_dir"])[0]["loss"] == pytest.approx(after, abs=1e-5)


@pytest.mark.parametrize(
    "shape", [{"target_modules": r".*\.(q|v)_proj", "rank_pattern": {"v_proj": 2}}, {"use_dora": True}], ids=str
)
def test_stock_pefts_adapter_goes_on_with_its_loss_and_gradient(options, other, tmp_path, shape):
    model = with_lora(stock_model(options["model"]), **shape)
    model.save_pretrained(tmp_path / "peft")
    assert (
        main(flags(other | {"adapters": tmp_path / "peft", "optim": "sgd", "max_grad_norm": 0, "weight_decay": 0})) == 0
    )
    loss, gradients = reference(model, rows_of(options | other))
    assert read_log(other["output_dir"])[0]["loss"] == pytest.approx(loss, abs=1e-5)
    trained = PeftModel.from_pretrained(stock_model(options["model"]), other["output_dir"] / "checkpoint-1")
    start = dict(model.named_parameters())
    for name, gradient in gradients.items():
        assert (start[name] - trained.get_parameter(name) - 0.01 * gradient).norm() <= 1e-5 * gradient.norm() + 1e-6


def test_every_wrong_way_leads_to_the_right_one(options, other, tmp_path, capsys):
    first = longspan.sft(**options | {"max_steps": 1})
    with_lora(stock_model(options["model"])).save_pretrained(tmp_path / "peft")
    del other["lora_dropout"]
    for wrong in (
        {"model": first.checkpoint},
        {"model": first.output_dir},
        {"resume_from_checkpoint": first.checkpoint},
        {"resume_from_checkpoint": tmp_path / "peft"},
    ):
        assert main(flags(other | wrong)) == 2
        assert "--adapters" in capsys.readouterr().err


def test_an_adapter_that_changes_its_base_can_reply_but_is_no_start_and_no_reference(options, tmp_path):
    with_lora(stock_model(options["model"]), init_lora_weights="pissa").save_pretrained(pissa := tmp_path / "pissa")
    assert longspan.infer(adapters=pissa, prompt="Hi", max_new_tokens=1)["response_tokens"] == 1
    with pytest.raises(longspan.Refused, match=r"--adapters .* changes the base model's weights"):
        longspan.sft(**options, adapters=pissa)
    write_jsonl(options["dataset"], [{"prompt": "Q", "chosen": "a", "rejected": "b"}])
    with pytest.raises(longspan.Refused, match=r"--ref_adapters .* changes the base model's weights"):
        longspan.rlhf(**options, ref_adapters=pissa)
