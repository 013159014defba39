"""How the flags of ms-swift and transformers are handled, and the errors for bad flags."""

import dataclasses
import re
from pathlib import Path

import pytest
from transformers import Seq2SeqTrainingArguments

from longspan import Refused
from longspan.commands.cli import main
from longspan.options.kinds import FIELDS, forms
from longspan.options.read import read_command_line
from longspan.options.resolve import check_values, complete
from longspan.options.schema import SftOptions
from longspan.options.swift import ALIASES, FIXED, IGNORED, translate
from tests.helpers import with_notices

OF_SWIFT = Path(__file__).with_name("swift_sft_flags.txt").read_text().partition("\n")[2].split()
OF_TRANSFORMERS = [field.name for field in dataclasses.fields(Seq2SeqTrainingArguments)]
SAMPLES = {"N": "3", "X": "0.25", "TEXT": "text", "JSON": '{"a": "b"}'}
TRANSLATED = {"bf16": "true", "fp16": "true", "deepspeed": "zero3"}


def checked(*words):
    return with_notices(check_values, read_command_line(list(words)))


def outcome(name):
    """Give the flag a value other than its default, and return "works", "noted", "refused" or what went wrong."""
    target, usual = ALIASES.get(name, name), SftOptions().model_dump()
    values = [SAMPLES.get(x, x) for x in forms(target)] if target in usual else [TRANSLATED.get(name, "7")]
    for value in ["4096"] if name == "max_pixels" else values:
        try:
            options, notices = checked(f"--{name}", value)
        except Refused as error:
            return (
                "refused" if re.fullmatch(rf"--{name}( 7)? is not available here\. .{{10,}}\.", str(error)) else error
            )
        if options.model_dump() != usual:
            return "works"
        if any(notice.startswith(f"--{name} has no effect here: ") for notice in notices):
            return "noted"
    return "works" if len(values) == 1 and target in usual else "is lost"


def test_every_flag_of_swift_sft_and_of_transformers_works_or_gets_a_note_or_a_remedy():
    assert len(OF_SWIFT) > 250
    outcomes = {name: outcome(name) for name in {*OF_SWIFT, *OF_TRANSFORMERS} - {"config"}}
    assert {name: found for name, found in outcomes.items() if found not in ("works", "noted", "refused")} == {}
    assert [outcomes[x] for x in ("early_stop_interval", "tf32", "push_to_hub")] == ["works", "noted", "refused"]
    assert "Unknown flag" in str(outcome("early_stop_intervall"))


def test_no_flag_is_both_an_option_and_in_a_table_and_remedies_name_real_flags():
    assert not (IGNORED.keys() | FIXED.keys() | ALIASES.keys()) & SftOptions.model_fields.keys()
    assert not IGNORED.keys() & FIXED.keys()
    said = " ".join([*IGNORED.values(), *(remedy for _, remedy in FIXED.values())])
    assert set(re.findall(r"--(\w+)", said)) <= FIELDS.keys()


def test_config_names_the_yaml_file_and_its_empty_values_mean_nothing(tmp_path):
    (path := tmp_path / "run.yaml").write_text("lora_rank: 3\nsave_strategy: no\nfsdp: []\nmax_epochs: null\n")
    options, notices = checked("--config", str(path), "--seed", "1")
    assert (options.lora_rank, options.save_strategy, options.seed, notices) == (3, "no", 1, [])


@pytest.mark.parametrize(
    ("line", "dtype"),
    [
        ("--bf16", "bfloat16"),
        ("--bf16 true --fp16 false --torch_dtype bf16", "bfloat16"),
        ("--bf16 false --fp16 true", "float16"),
        ("--bf16 false", "float32"),
        ("--fp16 false", "auto"),
    ],
)
def test_bf16_and_fp16_choose_the_dtype(line, dtype):
    assert checked(*line.split())[0].torch_dtype == dtype


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sft --bf16 --fp16", "both true"),
        ("sft --bf16 --torch_dtype float32", "--bf16 true contradicts --torch_dtype float32"),
        ("sft --bf16 false --torch_dtype bfloat16", "--bf16 false contradicts"),
        ("sft --push_to_hub true", "`longspan export --adapters RUN --push_to_hub true"),
        ("sft --hub_token hf_secret", "longspan: --hub_token is not available here. Set HF_TOKEN"),
        ("sft --warmup_steps 2.5", "a whole number, or a share below 1"),
        ("sft --colour blue", "Unknown flag --colour. See `longspan sft --help`."),
        ("rlhf --beat 0.1", "Did you mean --beta? See `longspan rlhf --help`."),
        ("infer --lora_rnak 4", "Unknown flag --lora_rnak. See `longspan infer --help`."),
        ("infer --merge_lora true", "run `longspan export`"),
        ("infer --vllm_max_model_len 8192", "export it"),
        ("eval --task loss", "Did you mean --tasks? See `longspan eval --help`."),
    ],
)
def test_what_is_said(capsys, line, message):
    assert main(line.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


def test_all_bad_flags_are_named_at_once(capsys):
    line = "eval --seed --needle_trials 0 --lora_rnak 4 --streaming true --lora_rank 0 --strict maybe --system a b"
    assert main(line.split()) == 2
    named = [re.search(r"--\w+", line)[0] for line in capsys.readouterr().err.splitlines()]
    assert sorted(named) == sorted(re.findall(r"--\w+", line))


def test_all_contradictions_are_named_at_once():
    options, _ = checked("--quant_bits", "4", "--tuner_type", "full", "--packing", "--engine", "stock")
    with pytest.raises(Refused, match=r"No model.*\nNo data.*\nQuantised.*\nOnly the tiled"):
        complete(options)


@pytest.mark.parametrize(
    ("schedule", "arguments", "message"),
    [
        ("cosine", {"min_lr": 1e-6}, "does not read. Use --lr_scheduler_type cosine_with_min_lr"),
        ("constant", {"speed": 1}, "It takes none"),
        ("cosine_with_min_lr", None, "needs either min_lr or min_lr_rate"),
        ("cosine_with_min_lr", {"min_lr": 1e-6, "min_lr_rate": 0.1}, "needs either"),
        ("cosine_with_min_lr", {"min_lr": 0.1}, "below the learning rate, 0.0001"),
        ("cosine_with_min_lr", {"min_lr_rate": "low"}, "valid number"),
        ("polynomial", {"power": float("nan")}, "finite"),
        ("warmup_stable_decay", None, "num_decay_steps"),
    ],
)
def test_a_schedule_with_wrong_settings_is_refused(schedule, arguments, message):
    given = {"model": "m", "dataset": "d", "lr_scheduler_type": schedule, "lr_scheduler_kwargs": arguments}
    with pytest.raises(Refused, match=message):
        complete(check_values(given))


def test_a_towers_learning_rate_is_ignored_only_while_the_tower_is_frozen():
    values, (notice,) = with_notices(translate, {"vit_lr": 1e-5})
    assert not values and notice.startswith("--vit_lr has no effect")
    with pytest.raises(Refused, match="--vit_lr is not available here"):
        with_notices(translate, {"vit_lr": 1e-5, "freeze_vit": "false"})
