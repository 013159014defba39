import os
import subprocess
import sys
from pathlib import Path

import pytest

from longspan import Refused
from longspan.commands.cli import main
from longspan.options.evaluation import EvalOptions
from longspan.options.read import read_command_line
from longspan.options.resolve import check_command_values, check_values, complete
from longspan.options.schema import GROUPS
from tests.helpers import with_notices
from tools.options import reference


def parse(line):
    options, notices = with_notices(check_values, read_command_line(["--model", "m", "--dataset", "d", *line.split()]))
    return complete(options), notices


@pytest.mark.parametrize("text", ["32768", "32,768", "32 768", "32k", "32 K", "３２７６８", "３２，７６８", "３２ｋ"])
def test_a_length_is_read_as_people_type_it(text):
    names = ("max_length", "max_model_len", "tile_size", "max_completion_length")
    options, _ = with_notices(check_values, dict.fromkeys(names, text) | {"lora_alpha": "０．５"})
    assert ({getattr(options, name) for name in names}, options.lora_alpha) == ({32768}, 0.5)


def test_a_comma_between_lengths_is_told_from_one_that_marks_thousands():
    typed = ["1,024, 16,384", "131,072", "256, 512；1.5k,1M", "2048,4096", 7]
    assert EvalOptions(needle_lengths=typed).needle_lengths == [
        1024,
        16384,
        2**17,
        256,
        512,
        1536,
        2**20,
        2048,
        4096,
        7,
    ]
    with pytest.raises(Refused, match="It should be 256512 for one length, or 256 512"):
        check_command_values({"needle_lengths": "256,512"}, EvalOptions)


def test_help_lists_every_flag_under_its_group_without_importing_torch():
    code = "import sys; from longspan.commands.cli import main; main(['rlhf', '-h']); assert 'torch' not in sys.modules"
    text = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    sections = {section.partition(":")[0]: section for section in text.split("\n\n")}
    for title, group in GROUPS.items():
        assert all(f"\n  --{name} " in sections[title] for name in group.model_fields)


def test_spellings():
    options, notices = parse(
        "--lora-rank=4 --use_dora --dataset_shuffle False --target_modules q_proj v_proj --torch_dtype bf16 "
        '--attn_impl flash_attn --rope_scaling {"factor":2} --max_steps -1 --system 42 --sequence_parallel_size 1'
    )
    assert (options.lora_rank, options.use_dora, options.dataset_shuffle) == (4, True, False)
    assert (options.target_modules, options.torch_dtype) == (["q_proj", "v_proj"], "bfloat16")
    assert (options.attn_impl, options.rope_scaling) == ("flash_attention_2", {"factor": 2})
    assert (options.max_steps, options.system, notices) == (None, "42", [])
    assert parse("--ulysses_seq_parallel false")[0].engine == "stock"


def test_defaults_that_follow_from_other_options():
    lora, full = parse("")[0], parse("--train_type full --per_device_train_batch_size 5 --save_steps 7")[0]
    assert (lora.learning_rate, lora.gradient_accumulation_steps) == (1e-4, 16)
    assert (full.learning_rate, full.gradient_accumulation_steps, full.eval_steps) == (1e-5, 4, 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_yaml_file(tmp_path, encoding):
    path = tmp_path / "run.yaml"
    path.write_text("train_type: full\nlearning-rate: 2e-5\nseed: 3\ndataset: [a, b]\nsystem: 你好\n", encoding)
    options = check_values(read_command_line([str(path), "--seed", "1", "--tuner_type", "lora"]))
    assert (options.tuner_type, options.learning_rate, options.seed) == ("lora", 2e-5, 1)
    assert (options.dataset, options.system) == (["a", "b"], "你好")


@pytest.mark.parametrize(
    "line",
    [
        "--gradient_checkpointing true",
        "--dataloader_num_workers 4",
        "--lora_rank 4 --tuner_type full",
        "--tile_size 8 --engine stock",
        "--eval_steps 3",
        "--stream true",
        "--galore_rank 4",
        "--quant_method bnb",
        "--bnb_4bit_quant_type fp4 --quant_bits 8",
        "--offload_dir scratch --offload none",
        "--offload_weights true --tuner_type full",
        "--sequence_parallel_mode gather",
        "--warmup_ratio 0.1 --lr_scheduler_type constant",
        "--warmup_ratio 0.1 --warmup_steps 5",
        "--early_stop_interval 3",
        "--eval_steps 3 --save_strategy epoch --val_dataset v",
        "--val_dataset v --eval_strategy no",
        "--save_steps 3 --save_strategy epoch",
        "--run_name first",
        "--adam_epsilon 1e-6 --optim sgd",
        "--template default",
    ],
)
def test_a_flag_without_effect_says_so(line):
    (notice,) = parse(line)[1]
    assert notice.startswith(f"{line.split()[0]} has no effect")


def test_a_flag_that_says_what_happens_anyway_is_accepted():
    assert parse("--task_type causal_lm --infer_backend pt --neftune_noise_alpha 0.0 --streaming False") == parse("")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lora_rnak 4", "Unknown flag --lora_rnak. Did you mean --lora_rank?"),
        ("--save_strategy often", "takes steps, epoch or no"),
        ("--template qwen", "--chat_template FILE"),
        ("--lora_rank 0", "greater than 0"),
        ("--lora_rank", "needs a value"),
        ("--learning_rate nan", "finite"),
        ("--tile_size big", "'auto', or a number of tokens, such as 32768 or 32k"),
        ("--max_length 32.000", "such as 32768 or 32k"),
        ("--max_length 3,2768", "such as 32768 or 32k"),
        ("--max_length 0k", "greater than 0"),
        ("--max_steps 10k", "a whole number, such as 1000"),
        ("--system be brief", "Put quotes"),
        ("--tuner_type ia3", "takes lora, qlora or full"),
        ("--quant_bits 3", "takes 4 or 8"),
        ("--quant_method gptq", "takes bnb."),
        ("--device_memory 24", "size with its unit"),
        ("--device cuda", "--device is a flag of `longspan plan`, and not of `sft`"),
        ("--strict maybe", "takes true or false"),
        ("--rope_scaling {oops", "--rope_scaling cannot be"),
        ('--rope_scaling {"rope_type":"yarn","facter":4}', "Did you mean 'factor'"),
        ('--rope_scaling {"type":"linear","beta_fast":4}', "linear scaling does not read"),
        ('--columns {"a":"context","a":"question"}', "the key a once"),
        pytest.param('--columns {"a":' + "[" * 10**5, "nested less deeply", id="deep JSON"),
        ("--system caf\udce9", "a byte that is not"),
        ("--lora_alpha 1e308", "less than"),
        ("--num_train_epochs 1e308", "less than"),
        ("--max_steps " + "9" * 23, "less than"),
        ("--ulysses_seq_parallel false --engine tiled", "both stock and tiled"),
    ],
)
def test_bad_flags_exit_2_with_one_message(capsys, line, message):
    assert main(["sft", *line.split()]) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        ("a: 1\nb: [", "not valid YAML at line 2: while parsing a flow node, expected"),
        ("- a", "no options"),
        ("max_steps: yes", "cannot be true"),
        ("max_steps: 1:30", "cannot be '1:30'"),
        ("seed: !!int abc", "not valid YAML"),
        ("columns: {a: context, a: question}", "a key twice"),
        ("system: &a [*a]", "with its aliases written out"),
        pytest.param("dataset: " + "[" * 3000, "nested too deeply", id="brackets"),
    ],
)
def test_bad_yaml(tmp_path, content, message):
    if content:
        (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(Refused, match=message):
        check_values(read_command_line([str(tmp_path / "run.yaml")]))


def test_repeated_lists_add_up_and_other_repeats_get_a_notice(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("dataset: a\nval_dataset: v\nseed: 1\ndataset: [b, c]\nseed: 2\n<<: {dataset: z, lora_rank: 3}\n")
    words = "--target_modules q k --val_dataset w --target-modules=v --train_type full --tuner_type lora"
    given, notices = with_notices(read_command_line, [str(path), *words.split()])
    assert given == {
        "dataset": ["a", "b", "c"],
        "val_dataset": ["w"],
        "target_modules": ["q", "k", "v"],
        "tuner_type": "lora",
        "seed": 2,
        "lora_rank": 3,
    }
    assert [notice.split()[0] for notice in notices] == ["--seed", "--tuner_type"]
    assert parse("--dataset e")[0].dataset == ["d", "e"]


def test_yaml_values_mean_what_they_mean_on_the_command_line(tmp_path):
    (path := tmp_path / "run.yaml").write_text(
        "seed: 0123\noutput_dir: 2024-13-45\nsystem: 2024-01-02\nmax_length: 32_768"
    )
    options = check_values(read_command_line([str(path)]))
    assert (options.seed, options.output_dir, options.system) == (123, "2024-13-45", "2024-01-02")
    assert options.max_length == 32768


def test_help_into_a_pipe_that_nobody_reads_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "longspan", "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_unknown_command_is_refused(capsys):
    assert main(["stf"]) == 2
    assert "longspan sft" in capsys.readouterr().err


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "examples").glob("*.yaml")), ids=lambda path: path.name
)
def test_example_configs_are_valid(path):
    options, notices = with_notices(check_values, read_command_line([str(path)]))
    assert complete(options).model
    assert not notices


def test_the_manuals_page_of_options_is_up_to_date():
    assert (Path(__file__).parents[2] / "docs/options.md").read_text() == reference() + "\n", "run `make docs`"
