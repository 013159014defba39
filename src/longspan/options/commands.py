"""The table of commands, and the options that each has besides the shared ones in `schema.py`."""

from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from longspan.options.common import ReplyOptions, ResultOptions
from longspan.options.data import DataOptions
from longspan.options.evaluation import EvalOptions
from longspan.options.export import ExportOptions
from longspan.options.group import Group, option
from longspan.options.images import ViewOptions
from longspan.options.online import SamplingOptions
from longspan.options.schema import (
    ClassifierOptions,
    LengthOptions,
    ModelOptions,
    PreferenceOptions,
    RanksOptions,
    RlhfOptions,
    SeedOptions,
    SftOptions,
    TrainOptions,
)
from longspan.options.tuning import TuningOptions
from longspan.options.value_types import Length, PathText, Several, Text
from longspan.utils.cards import CARDS, card_key


class EventOptions(Group):
    """The options of a training command that are not recorded in its checkpoints."""

    events_file: PathText | None = option(
        None, "Append the run's events to this file as JSON lines, so that another program can follow the run."
    )


class PlanOptions(ResultOptions):
    """What `plan` takes besides the options of `sft`."""

    device: Literal["auto", "cpu", "cuda"] = option(
        "auto", "Plan for this kind of device, even if this machine does not have one."
    )
    gpu: Annotated[str, BeforeValidator(str), AfterValidator(card_key)] | None = option(
        None, f"Plan for the memory and speed of this GPU, even on another machine: {', '.join(CARDS)}."
    )
    gpus: PositiveInt | None = option(
        None,
        "Recommend the fastest layout for this many GPUs. Any of --sequence_parallel_size, --tp_size, --shard and "
        "--offload_optimizer that you give are kept.",
    )


class DataCommandOptions(ResultOptions):
    """What `data` takes besides the options of `sft`."""

    samples: NonNegativeInt = option(3, "Number of sample rows to print.")
    full_samples: bool = option(False, "Print the sample rows whole, with their line breaks, and not shortened.")
    dump: PathText | None = option(None, "Write the training rows' input_ids and labels to this file, as JSONL.")


class VerifyOptions(ResultOptions):
    """What `verify` takes besides the options of `sft`."""

    length: Length | None = option(
        None,
        "Tokens in the test row. Default: 4096 on a GPU that has room for it, and otherwise 512, but at most "
        "max_length.",
    )


class InferOptions(SamplingOptions, ReplyOptions):
    """What `infer` takes besides the options of `sft`."""

    prompt: Text | None = option(None, "One question to answer. Without it or val_dataset, a chat begins.")
    file: Several | None = option(
        None,
        "The documents that the question or the chat is about: PDF, Word, HTML, Markdown or text files, images, "
        "videos, or a folder.",
    )
    result_path: PathText | None = option(
        None, "A new JSONL file for the replies to val_dataset. Default: result/<time>.jsonl."
    )
    num_return_sequences: Annotated[int, Field(gt=0, le=2**16)] = option(
        1, "How many replies to sample for each question. They are generated together, and read the prompt once."
    )
    repetition_penalty: Annotated[float, Field(ge=1e-15)] | None = option(
        None, "A value above 1 makes tokens that have already appeared less likely."
    )


class WebUiOptions(Group):
    """The options of `web-ui`, which uses none of the shared options."""

    server_name: PathText = option(
        "127.0.0.1", "The address to listen on. An address that other machines can reach needs --login."
    )
    server_port: Annotated[int, Field(ge=0, lt=2**16)] = option(7860, "The port to listen on. 0 picks any free port.")
    login: Text | None = option(
        None, "The USER:PASSWORD that the browser must give. Put it in a YAML file to hide it from `ps`."
    )
    ui_dir: PathText = option("~/.longspan/web-ui", "Where the list of runs, their logs and uploads are kept.")


class Command(NamedTuple):
    function: str  # "module:name" of the function to call, with the flags as keyword arguments
    summary: str
    usage: str  # what follows the command's name, and any further paragraphs
    options: type[Group]  # the options that only this command takes
    # The shared options that the command uses, or None for all. It accepts the others too, so that one YAML file works
    # for every command.
    uses: tuple[str, ...] | None = None
    shared: type[TrainOptions] = SftOptions
    verdict: str | None = None  # the key in the command's result that decides between exit status 0 and 1
    output: str | None = None  # the help text of --output_dir, for a command that does not write a training run there


_LOADING = (
    *ModelOptions.model_fields,
    "quant_bits",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "quant_experts",
    "chat_template",
)
_READING = (
    "dataset",
    "val_dataset",
    "columns",
    "system",
    "max_length",
    "strict",
    "dataset_encoding",
    "ignore_unused_text",
    "media_dir",
    "dataset_cache_dir",
    *ViewOptions.model_fields,
)
_SEEDS = tuple(SeedOptions.model_fields)
_PROMPTING = ("use_chat_template", "enable_thinking", "join_files")
_TRAINING_ONLY = ("keep_attention", "stream_kv", "keep_layers", "keep_inputs", "overlap_groups", "use_liger_kernel")
_RUNNING = (*(x for x in LengthOptions.model_fields if x not in _TRAINING_ONLY), "sequence_parallel_size")
_STEP_SIZE = ("per_device_train_batch_size", "gradient_accumulation_steps")
_VERIFYING = (
    *(x for group in (ModelOptions, TuningOptions, RanksOptions, ClassifierOptions) for x in group.model_fields),
    *(x for x in LengthOptions.model_fields if not x.endswith("_memory")),
    *(x for x in PreferenceOptions.model_fields if not x.startswith("ref_")),
    *("max_length", "seed", "router_aux_loss_coef", "freeze_vit", "freeze_aligner"),
)
_REPLYING = (*_LOADING, *_READING, *_SEEDS, *_PROMPTING, *_RUNNING)
_MEASURING = ("truncation_strategy", "loss_scale", "split_turns", "share_prefix", "split_dataset_ratio", "split_by")
_TRAINING = "[CONFIG.yaml] --model MODEL --dataset FILE [FILE ...] [--flag VALUE ...]"
_API = "longspan.commands.api"

COMMANDS = {
    "sft": Command(
        f"{_API}:sft",
        "Fine-tune a Hugging Face language model on long text, with exact gradients.",
        _TRAINING,
        EventOptions,
    ),
    "pt": Command(
        f"{_API}:pt",
        "Train on plain text: every token counts in the loss, and no chat template is used.",
        f"{_TRAINING}\n\nIt is sft with --use_chat_template false --loss_scale all.",
        EventOptions,
    ),
    "rlhf": Command(
        f"{_API}:rlhf",
        "Tune on preferences (DPO, KTO, ORPO, SimPO, CPO), rewards (GRPO) or a teacher, or train a reward model.",
        "[CONFIG.yaml] --model MODEL --dataset FILE [--rlhf_type dpo] [--flag VALUE ...]",
        EventOptions,
        shared=RlhfOptions,
    ),
    "plan": Command(
        f"{_API}:plan",
        "Estimate a training run's memory and time, and say whether it fits, without loading weights.",
        "[CONFIG.yaml] --model MODEL --max_length N [--flag VALUE ...]\n\n"
        "The model may be a folder with only config.json. With --dataset, the plan is for the longest rows in it.",
        PlanOptions,
        verdict="fits",
    ),
    "verify": Command(
        f"{_API}:verify",
        "Compare the engine's loss and gradients with the stock model's, on your weights, device and layout.",
        "[CONFIG.yaml] --model MODEL [--flag VALUE ...]",
        VerifyOptions,
        _VERIFYING,
        verdict="matches",
    ),
    "data": Command(
        f"{_API}:data",
        "Show the training rows: their layout, their lengths, and which tokens count in the loss.",
        f"{_TRAINING}\n\nIt needs the model's tokenizer, and not its weights. It also accepts the other flags of sft.",
        DataCommandOptions,
        (
            *ModelOptions.model_fields,
            *DataOptions.model_fields,
            *ViewOptions.model_fields,
            *_SEEDS,
            *_STEP_SIZE,
            *ClassifierOptions.model_fields,
            "rlhf_type",
            "num_generations",
            "max_completion_length",
            "reward_funcs",
        ),
    ),
    "infer": Command(
        f"{_API}:infer",
        "Ask a model about a long document, chat with it, or answer a data set.",
        "(--adapters CHECKPOINT | --model MODEL) [--file FILE] [--prompt TEXT] [--flag ...]",
        InferOptions,
        _REPLYING,
    ),
    "eval": Command(
        f"{_API}:evaluate",
        "Measure a model: its loss by position, its answers, and whether it finds a fact hidden in a long text.",
        "(--adapters CHECKPOINT | --model MODEL) [--val_dataset FILE] [--flag VALUE ...]",
        EvalOptions,
        (*_REPLYING, *_MEASURING, "output_dir"),
        output="A new or empty folder for the results. Default: eval/<time>.",
    ),
    "export": Command(
        f"{_API}:export",
        "Merge an adapter into its model, as a folder that transformers loads.",
        "--adapters CHECKPOINT --merge_lora true [--output_dir FOLDER]",
        ExportOptions,
        (*_LOADING, "system", "use_chat_template", "enable_thinking", "output_dir"),
        output="A new or empty folder for the model. Default: <checkpoint>-merged.",
    ),
    "web-ui": Command(
        "longspan.ui.command:web_ui",
        "Set up, check, start and watch a run in the browser.",
        "[CONFIG.yaml] [--flag VALUE ...]",
        WebUiOptions,
        (),
    ),
}
