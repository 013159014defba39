"""The table of commands, and the options that each has besides the shared ones in `schema.py`."""

from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from longspan.options.schema import (
    DataOptions,
    Group,
    LengthOptions,
    ModelOptions,
    PreferenceOptions,
    RanksOptions,
    RlhfOptions,
    SeedOptions,
    SftOptions,
    TrainOptions,
    TuningOptions,
    option,
)
from longspan.options.value_types import PathText, Text, as_several
from longspan.utils.cards import CARDS, card_key


class EventOptions(Group):
    """What a command that trains takes besides the options that its checkpoints record."""

    events_file: PathText | None = option(None, "Append the run's events to this file as JSON lines, for a program.")


class ResultOptions(Group):
    json_file: PathText | None = Field(None, alias="json", description="Also write the result to this file.")


class PlanOptions(ResultOptions):
    """What `plan` takes besides the options of `sft`."""

    device: Literal["auto", "cpu", "cuda"] = option("auto", "Plan for this kind of device, even if it is not here.")
    gpu: Annotated[str, BeforeValidator(str), AfterValidator(card_key)] | None = option(
        None, f"Plan for this card's memory and speed: {', '.join(CARDS)}."
    )
    gpus: PositiveInt | None = option(
        None, "Recommend the fastest layout for this many GPUs. Ranks flags that you give are kept."
    )


class DataCommandOptions(ResultOptions):
    """What `data` takes besides the options of `sft`."""

    samples: NonNegativeInt = option(3, "Rows to show.")
    dump: PathText | None = option(None, "Write the training rows' input_ids and labels to this file, as JSONL.")


class VerifyOptions(ResultOptions):
    """What `verify` takes besides the options of `sft`."""

    length: PositiveInt | None = option(
        None, "Tokens in the row. Default: 4096 on a GPU that has room for it, and otherwise 512, up to max_length."
    )


class TrainedOptions(Group):
    adapters: PathText | None = option(None, str(TuningOptions.model_fields["adapters"].description))


class ReplyOptions(TrainedOptions):
    max_new_tokens: PositiveInt | None = option(
        None, "Most tokens in a reply. Default: 1024 for infer; in eval, twice the longest answer, and 32 for needles."
    )


def _zero_if_tiny(temperature: float) -> float:
    """Dividing by it would overflow float32, and would otherwise choose the likeliest token too."""
    return temperature if temperature > 1e-15 else 0.0


class InferOptions(ReplyOptions):
    """What `infer` takes besides the options of `sft`."""

    prompt: Text | None = option(None, "One question to answer. Without it or val_dataset, a chat begins.")
    file: PathText | None = option(None, "A text file that the question or the chat is about.")
    result_path: PathText | None = option(
        None, "A new JSONL file for the replies to val_dataset. Default: result/<time>.jsonl."
    )
    temperature: Annotated[NonNegativeFloat, AfterValidator(_zero_if_tiny)] | None = option(
        None, "0 takes the likeliest token. Default: the model's setting."
    )
    top_p: Annotated[float, Field(gt=0, le=1)] | None = option(None, "Sample among tokens with this much probability.")
    top_k: PositiveInt | None = option(None, "Sample among so many tokens.")
    repetition_penalty: Annotated[float, Field(ge=1e-15)] | None = option(
        None, "Above 1, make tokens that have appeared less likely."
    )


class EvalOptions(ReplyOptions, ResultOptions):
    """What `eval` takes besides the options of `sft`."""

    tasks: Annotated[list[Literal["loss", "answers", "needle"]], BeforeValidator(as_several)] = option(
        [], "What to measure. Default: loss with a data set or the run's held-out rows, and otherwise needle."
    )
    needle_lengths: Annotated[list[PositiveInt], BeforeValidator(as_several)] = option(
        [], "Tokens in the prompts that hide a needle. Default: four lengths up to 8192, or the model's limit."
    )
    needle_depths: Annotated[
        list[Annotated[float, Field(ge=0, le=1)]], BeforeValidator(as_several), Field(min_length=1)
    ] = option([0, 0.25, 0.5, 0.75, 1], "Where it is hidden, from 0 (the start) to 1.")
    needle_trials: Annotated[int, Field(gt=0, le=10**6)] = option(1, "Needles for each length and depth.")
    haystack: PathText | None = option(None, "A text file to hide the needles in. Default: generated sentences.")
    compare: PathText | None = option(
        None, "Measure this too: a model, a checkpoint, base (without the adapter), or stock (the plain engine)."
    )


class ExportOptions(TrainedOptions):
    """What `export` takes besides the options of `sft`."""

    merge_lora: bool = option(True, "Merge the adapter into the weights. false: push the adapter as it is.")
    push_to_hub: bool = option(False, "Upload the result, or an earlier export, to the Hugging Face hub.")
    hub_model_id: PathText | None = option(None, "The repository there, as USER/NAME or NAME. It is created if new.")
    hub_private_repo: bool | None = option(
        None, "Default: create a new one as private. true: also refuse one that is public. false: create it as public."
    )
    # Any value is taken here and checked later, because a refusal of a value quotes it.
    hub_token: Annotated[str, BeforeValidator(str)] | None = Field(
        None, description="A token with write access. Default: $HF_TOKEN, or that of `hf auth login`.", repr=False
    )
    commit_message: Annotated[Text, Field(min_length=1)] = option("update files", "The message of that commit.")


class WebUiOptions(Group):
    """All that `web-ui` takes."""

    server_name: PathText = option("127.0.0.1", "The address to listen on. Any but a loopback one needs --login.")
    server_port: Annotated[int, Field(ge=0, lt=2**16)] = option(7860, "The port. 0 takes any free one.")
    login: Text | None = option(None, "USER:PASSWORD that the browser must give. A YAML file keeps it out of `ps`.")
    ui_dir: PathText = option("~/.longspan/web-ui", "Where the list of runs, their logs and uploads are kept.")


class Command(NamedTuple):
    function: str  # "module:name". It takes the flags as keywords
    summary: str
    usage: str  # what follows the command's name, and any further paragraphs
    options: type[Group]  # that it alone takes
    # Of the shared options, those that it uses; None for all. It accepts the others, so that one YAML file serves all.
    uses: tuple[str, ...] | None = None
    shared: type[TrainOptions] = SftOptions
    verdict: str | None = None  # the key of its result that decides between exit status 0 and 1
    output: str | None = None  # the help of --output_dir, if that is not a run's folder


_LOADING = (
    *ModelOptions.model_fields,
    "quant_bits",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "quant_experts",
    "chat_template",
)
_READING = ("dataset", "val_dataset", "columns", "system", "max_length", "strict", "dataset_encoding")
_SEEDS = tuple(SeedOptions.model_fields)
_PROMPTING = ("use_chat_template", "enable_thinking", "join_files")
_TRAINING_ONLY = ("keep_attention", "stream_kv", "keep_layers", "use_liger_kernel")
_RUNNING = (*(x for x in LengthOptions.model_fields if x not in _TRAINING_ONLY), "sequence_parallel_size")
_STEP_SIZE = ("per_device_train_batch_size", "gradient_accumulation_steps")
_VERIFYING = (
    *(x for group in (ModelOptions, TuningOptions, RanksOptions) for x in group.model_fields),
    *(x for x in LengthOptions.model_fields if not x.endswith("_memory")),
    *(x for x in PreferenceOptions.model_fields if not x.startswith("ref_")),
    *("max_length", "seed", "router_aux_loss_coef"),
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
        "The same on plain text: all of it is trained, and no chat template is used.",
        f"{_TRAINING}\n\nIt is sft with --use_chat_template false --loss_scale all.",
        EventOptions,
    ),
    "rlhf": Command(
        f"{_API}:rlhf",
        "Tune on preferences, by DPO, KTO, ORPO, SimPO or CPO.",
        "[CONFIG.yaml] --model MODEL --dataset FILE [--rlhf_type dpo] [--flag VALUE ...]",
        EventOptions,
        shared=RlhfOptions,
    ),
    "plan": Command(
        f"{_API}:plan",
        "Say what that run would need and whether it fits, without loading weights.",
        "[CONFIG.yaml] --model MODEL --max_length N [--flag VALUE ...]\n\n"
        "The model may be a folder with only config.json. With --dataset, its longest rows are planned for.",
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
        "Show the rows that it would train on: their layout, their lengths, and what is learnt.",
        f"{_TRAINING}\n\nIt needs the model's tokenizer, and not its weights. It also accepts the other flags of sft.",
        DataCommandOptions,
        (*ModelOptions.model_fields, *DataOptions.model_fields, *_SEEDS, *_STEP_SIZE, "rlhf_type"),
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
        "Measure loss by position, answers, and retrieval of a hidden fact.",
        "(--adapters CHECKPOINT | --model MODEL) [--val_dataset FILE] [--flag VALUE ...]",
        EvalOptions,
        (*_REPLYING, *_MEASURING, "dataset_cache_dir", "output_dir"),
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
