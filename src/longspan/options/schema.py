"""The options, in groups. The command line, YAML files, `longspan.sft()` and the help all come from these classes.

A component takes the smallest class that has what it reads, and a command is composed of those, at the end of the file.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from longspan.options.objectives import OBJECTIVES, SUPERVISED, ObjectiveSpec
from longspan.options.value_types import (
    LARGEST_FACTOR,
    AttnImpl,
    Dtype,
    Factor,
    LossScale,
    PathText,
    RankCount,
    RopeScaling,
    Schedule,
    Several,
    Share,
    Size,
    StepsOrShare,
    Strategy,
    Text,
    Tracker,
    as_list,
    as_several,
    checked_encoding,
    from_json,
    spelled,
)
from longspan.utils.errors import Refused

ROWS_PER_STEP = 16


def option(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @property
    def given(self) -> dict[str, Any]:
        """The options that were set, and did not just take their default."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def updated(self, **changes: Any) -> Self:
        """A copy with these values, which are validated as a user's are: many come from a model's files."""
        values = self.given | changes
        try:
            return self.model_validate(values, by_name=True)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if name not in type(self).model_fields:
                raise
            raise Refused(f"--{name} would be {values[name]!r}. {problem['msg']}: set it yourself.") from None


class WeightsOptions(Group):
    model: PathText = option("", "Hub id or folder of a causal language model. Required.")
    model_revision: PathText | None = option(
        None, "Its branch, tag or commit on the hub. Checkpoints record the commit."
    )
    torch_dtype: Dtype = option(
        "auto", "Dtype of weights and activations. auto: bfloat16 on a GPU (float16 on an old one), float32 on a CPU."
    )
    attn_impl: AttnImpl = option(
        "auto",
        "Attention kernel. auto: the fastest that passes a self-check. sdpa: the first of PyTorch's own that does.",
    )
    rope_scaling: RopeScaling | None = option(
        None, "Stretch positions to max_model_len, or give RoPE parameters. none: allow longer rows without that."
    )
    max_model_len: PositiveInt | None = option(None, "The length that rope_scaling stretches to. Default: max_length.")
    trust_remote_code: bool = option(False, "Run Python code that comes with the model or its tokenizer.")


class HubOptions(Group):
    use_hf: Literal["auto"] | bool = option("auto", "true or auto: the Hugging Face hub. false: ModelScope.")


class ModelOptions(HubOptions, WeightsOptions):
    """Pydantic lists the last base's fields first."""


class TuningOptions(Group):
    tuner_type: Literal["lora", "qlora", "full"] = option(
        "lora", "Train an adapter, one on 4-bit weights, or every weight."
    )
    adapters: PathText | None = option(
        None, "A checkpoint, a run's folder or a PEFT adapter: the one to use, or to train on with a new optimizer."
    )
    lora_rank: PositiveInt = option(8, "Rank of the LoRA matrices.")
    lora_alpha: Annotated[int, Field(gt=0, le=2**62)] | Factor = option(
        32, "The adapter is scaled by lora_alpha / lora_rank."
    )
    lora_dropout: Share = option(0.05, "Dropout on the adapter's input. In `rlhf` the default is 0.")
    target_modules: Several = option(["all-linear"], "Modules to adapt. all-linear: every linear layer but the head.")
    target_parameters: Several = option(
        [], "Stacked experts to adapt, such as experts.gate_up_proj. It needs --lora_dropout 0."
    )
    modules_to_save: Several = option([], "Modules to train whole beside the adapter, such as lm_head.")
    use_rslora: bool = option(False, "Scale by lora_alpha / sqrt(lora_rank).")
    use_dora: bool = option(False, "Train a magnitude beside each adapter (DoRA).")
    quant_method: Annotated[Literal["bnb"], spelled(bitsandbytes="bnb")] = option(
        "bnb", "What quantises: bitsandbytes."
    )
    quant_bits: Annotated[Literal[4, 8], spelled(**{"4": 4, "8": 8})] | None = option(
        None, "Quantise the layers' frozen weights. qlora means 4."
    )
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = option("nf4", "The 4-bit number format.")
    bnb_4bit_use_double_quant: bool = option(True, "Quantise the 4-bit weights' scales too.")
    quant_experts: bool = option(True, "In 4 bits, quantise stacked experts as well as linear layers.")
    use_galore: bool = option(
        False, "In full tuning, keep optimizer state for low-rank projections of the layers' matrices."
    )
    galore_rank: PositiveInt = option(128, "Rank of those projections.")
    galore_update_proj_gap: PositiveInt = option(50, "Steps between choosing them anew.")
    galore_scale: Factor = option(1.0, "Factor on the projected updates.")


class DataOptions(Group):
    dataset: Several = option(
        [],
        "Files, folders, patterns or hub ids, as NAME[:SUBSET][#N]. #N takes or repeats to N rows. Required.",
    )
    interleave_prob: Annotated[list[Factor], BeforeValidator(as_several)] = option(
        [], "A weight for each data set: its share of the rows. Default: all rows of each."
    )
    stopping_strategy: Literal["first_exhausted", "all_exhausted"] = option(
        "first_exhausted", "With interleave_prob, an epoch ends when one data set is used up, or when all are."
    )
    join_files: bool = option(False, "Make each folder or pattern one document, each file under its path.")
    val_dataset: Several = option([], "The same, for the validation loss.")
    split_dataset_ratio: Share = option(0.0, "Share of the training rows to hold out for validation instead.")
    split_by: Literal["document", "record", "group"] = option(
        "document", "What that split keeps on one side: rows on one document, of one record, or of one prefix group."
    )
    columns: Annotated[dict[Text, Text], BeforeValidator(from_json)] | None = option(
        None, 'Give columns their roles: {"body": "context", "notes": "_"}. Those with one role are joined; _ drops.'
    )
    system: Text | None = option(None, "System prompt for conversations that have none, or a .txt file that holds it.")
    chat_template: PathText | None = option(
        None, "A Jinja file to use in place of the model's chat template, or plain."
    )
    use_chat_template: bool = option(True, "false: write conversations as plain text, as `pt` does.")
    enable_thinking: bool | None = option(None, "The chat template's switch for reasoning. Default: its own.")
    split_turns: bool = option(False, "A row for each reply, so that earlier replies are trained with their reasoning.")
    max_length: PositiveInt | None = option(None, "Most tokens in a row. Default: the model's limit.")
    truncation_strategy: Literal["error", "delete", "left", "right", "middle", "split"] = option(
        "error", "For a row over max_length: refuse it, drop it, drop that part of its prompt, or split plain text."
    )
    packing: bool = option(False, "Join rows into packs of max_length, within which they do not see each other.")
    share_prefix: bool = option(True, "Compute once what the rows of a step begin with alike. Gradients stay exact.")
    group_by_prefix: Literal["auto"] | bool = option(
        "auto", "Put rows with a long common beginning in one step. auto: if that saves a third of the work."
    )
    loss_scale: LossScale = option(
        "default", "Train on replies, the last one, or all text. ignore_empty_think masks an empty think block."
    )
    dataset_shuffle: bool = option(True, "Shuffle the rows anew in each epoch.")
    strict: bool = option(True, "Refuse a broken row. false: skip it and count it.")
    dataset_encoding: Annotated[str, AfterValidator(checked_encoding)] | None = option(
        None, "The encoding of files that are not Unicode, such as gb18030 or cp1252."
    )
    dataset_num_proc: PositiveInt | None = option(None, "Threads that tokenise. Default: one for each core, up to 8.")
    dataset_cache_dir: PathText | None = option(
        None, "Where tokens are kept. Default: $LONGSPAN_CACHE, or longspan in $XDG_CACHE_HOME or ~/.cache."
    )

    @property
    def is_pretraining(self) -> bool:
        """Whether the rows are read as `pt` reads them."""
        return not self.use_chat_template and self.loss_scale == "all"


if TYPE_CHECKING:
    RlhfType = str
else:
    RlhfType = Literal[tuple(OBJECTIVES)]


class ObjectiveOptions(Group):
    rlhf_type: RlhfType | None = option(None, "The objective of `rlhf`, where the default is dpo.")

    @property
    def objective(self) -> ObjectiveSpec:
        return OBJECTIVES[self.rlhf_type] if self.rlhf_type else SUPERVISED


class PreferenceOptions(ObjectiveOptions):
    beta: Factor | None = option(None, "Scale of the rewards; for orpo, weight of the odds. Default: 0.1, simpo 2.")
    loss_type: Literal["sigmoid", "ipo", "hinge", "simpo", "kto"] | None = option(
        None, "For dpo and cpo: sigmoid (the default), ipo or hinge."
    )
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = option(0.0, "Share of the pairs taken to be mislabelled.")
    rpo_alpha: NonNegativeFloat | None = option(None, "For dpo: weight of an added NLL loss on the chosen replies.")
    cpo_alpha: NonNegativeFloat = option(1.0, "The same for cpo and simpo. 0 gives pure SimPO.")
    simpo_gamma: NonNegativeFloat = option(1.0, "For simpo: the margin that rewards should have.")
    desirable_weight: NonNegativeFloat = option(1.0, "For kto: weight of the rows whose label is true.")
    undesirable_weight: NonNegativeFloat = option(1.0, "The same for those whose label is false.")
    ref_model: PathText | None = option(
        None, "The reference of dpo and kto. Default: the model that the run starts as."
    )
    ref_adapters: PathText | None = option(None, "An adapter on the reference. Default: adapters, without ref_model.")


class BatchOptions(Group):
    num_train_epochs: Annotated[float, Field(gt=0, le=10**15)] = option(
        3.0, "Passes over the data. Unless you set it, `sft` makes up to 10 over fewer than 34 rows."
    )
    max_steps: Annotated[int, Field(gt=0, lt=2**63)] | None = option(
        None, "Optimizer steps to take, whatever num_train_epochs says."
    )
    per_device_train_batch_size: PositiveInt = option(1, "Rows in one call of the model.")
    per_device_eval_batch_size: PositiveInt = option(1, "The same, for validation.")
    gradient_accumulation_steps: PositiveInt | None = option(
        None, "Calls per step. Default: enough for 16 rows, or for fewer on a small data set."
    )

    @property
    def rows_per_step(self) -> int:
        """Of one data-parallel group."""
        return self.per_device_train_batch_size * (self.gradient_accumulation_steps or 1)


class SeedOptions(Group):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = option(42, "Seed of initialisation, data order and dropout.")
    data_seed: Annotated[int, Field(ge=0, lt=2**32)] | None = option(
        None, "Another seed for the rows' order, samples and validation split. Default: seed."
    )

    @property
    def seed_of_data(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed


class StepsOptions(SeedOptions, BatchOptions):
    """How many steps, of how many rows, in what order."""


class OptimizerOptions(Group):
    optim: Annotated[
        Literal["adamw", "adamw_8bit", "sgd"],
        spelled(adamw_bnb_8bit="adamw_8bit", adamw_torch="adamw", adamw_torch_fused="adamw"),
    ] = option("adamw", "The optimizer. adamw_8bit keeps its state in 8 bits. sgd has no momentum.")
    learning_rate: Annotated[float, Field(ge=0, le=LARGEST_FACTOR)] | None = option(
        None, "Peak learning rate. Default: 1e-4, or 1e-5 for full tuning."
    )
    lr_scheduler_type: Schedule = option("cosine", "The schedule, as in transformers.")
    lr_scheduler_kwargs: Annotated[dict[Text, Any], BeforeValidator(from_json)] | None = option(
        None, 'Its own settings, such as {"min_lr": 1e-6} for cosine_with_min_lr.'
    )
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = option(0.0, "Share of the steps over which the rate rises.")
    warmup_steps: StepsOrShare = option(0, "Their number instead, or below 1 their share.")
    weight_decay: NonNegativeFloat = option(0.1, "Weight decay of matrices. Biases and norms have none.")
    adam_beta1: Share = option(0.9, "AdamW's decay of the mean gradient.")
    adam_beta2: Share = option(0.95, "AdamW's decay of the mean squared gradient.")
    adam_epsilon: Annotated[float, Field(ge=1e-30, le=1)] = option(1e-8, "What AdamW adds to its denominator.")
    router_aux_loss_coef: NonNegativeFloat = option(0.0, "Weight of the balance loss of a mixture of experts.")
    max_grad_norm: NonNegativeFloat = option(1.0, "Clip the gradient to this norm. 0 is off.")


class LengthOptions(Group):
    engine: Literal["tiled", "stock"] = option("tiled", "stock: the plain model with checkpointing, for comparison.")
    tile_size: Literal["auto"] | PositiveInt = option(
        "auto", "Tokens a layer sees at once on each rank, the whole batch counted."
    )
    offload: Literal["auto", "none", "cpu", "disk"] = option(
        "auto", "Where activations are offloaded. auto: only what does not fit. A full host spills to the disk."
    )
    offload_weights: bool = option(False, "Keep the layers' frozen weights on the host, and fetch them a layer ahead.")
    offload_dir: PathText | None = option(None, "A folder on a fast local disk. Default: the temporary folder.")
    keep_attention: Literal["auto"] | bool = option(
        "auto", "Keep attention's outputs, or recompute them in half the memory."
    )
    stream_kv: Literal["auto"] | bool = option("auto", "Offload one layer's keys and values too. auto: if need be.")
    keep_layers: Literal["auto"] | NonNegativeFloat = option(
        "auto", "Layers that keep their activations and are not recomputed. auto: as many as spare memory holds."
    )
    use_liger_kernel: Literal["auto"] | bool = option(
        "auto", "Liger's norm, SwiGLU, RoPE and loss kernels. auto: on a GPU, if they are installed and pass a check."
    )
    device_memory: Size | None = option(
        None, "Memory to plan for on each device, such as 24GiB. Default: what is free."
    )
    host_memory: Size | None = option(None, "The same for each machine's own memory, beside its GPUs.")


class RanksOptions(Group):
    sequence_parallel_size: RankCount = option(1, "Devices that share each row. Any number works with any model.")
    sequence_parallel_mode: Literal["auto", "ulysses", "gather"] = option(
        "auto", "What they exchange around attention: tokens for heads, all keys and values, or the best mix."
    )
    tp_size: RankCount = option(1, "Devices that split each layer's heads and MLP. It must divide the K/V heads.")
    shard: Literal["none", "optimizer", "full"] = option(
        "none", "Divide the optimizer's state and the gradients among the ranks (ZeRO-2), or the weights too (ZeRO-3)."
    )
    offload_optimizer: bool = option(
        False, "Keep the optimizer's state on the host, with any shards, and update there."
    )
    ddp_timeout: Annotated[int, Field(gt=0, lt=2**31)] = option(
        600, "Seconds for which a rank may make no progress before the job ends."
    )

    @property
    def ranks_per_row(self) -> int:
        return self.sequence_parallel_size * self.tp_size

    @property
    def is_divided(self) -> bool:
        """Whether a rank holds only a part of the trained weights."""
        return self.tp_size > 1 or self.shard != "none"


class OutputOptions(Group):
    output_dir: PathText | None = option(None, "Where the run is written. Default: output/<model name>.")
    add_version: bool = option(True, "Write into a new v0-<time> subfolder.")
    logging_steps: PositiveInt = option(5, "Log every so many steps, and the first and last.")
    save_strategy: Strategy = option("steps", "Save every save_steps, after each epoch, or only at the end.")
    save_steps: PositiveInt = option(500, "Save a checkpoint every so many steps, and after the last.")
    save_minutes: NonNegativeFloat = option(
        30.0, "Also save when so many minutes have passed. The next checkpoint replaces such a one. 0 is off."
    )
    eval_strategy: Strategy | None = option(
        None, "Validate every eval_steps, after each epoch, or never. Default: with each save."
    )
    eval_steps: PositiveInt | None = option(
        None, "Validate every so many steps, and after the last. Default: save_steps."
    )
    eval_on_start: bool = option(False, "Also validate before the first step.")
    metric_for_best_model: Text = option("loss", "The validation figure that says which checkpoint is the best.")
    greater_is_better: bool | None = option(None, "For that figure. Default: true, unless it is a loss.")
    load_best_model_at_end: bool = option(False, "Give the best checkpoint as the run's result, and not the last.")
    early_stop_interval: NonNegativeInt | None = option(
        None, "End the run after so many validations in a row that are no better than the best. 0 is off."
    )
    save_total_limit: PositiveInt | None = option(None, "Checkpoints to keep. The newest and the best always stay.")
    save_only_model: bool = option(False, "Leave out the optimizer's state. Such a checkpoint cannot be resumed.")
    resume_from_checkpoint: PathText | None = option(None, "A checkpoint folder, or auto: the newest under output_dir.")
    allow_changed_data: bool = option(False, "Resume although the training rows differ from the checkpoint's.")
    report_to: Annotated[list[Tracker], BeforeValidator(as_list)] = option(
        ["tensorboard"], "Where scalars go besides logging.jsonl."
    )
    run_name: Text | None = option(None, "The run's name in wandb, SwanLab or MLflow. Default: its folder.")
    project: Text | None = option(
        None, "Its project there (MLflow's experiment). Default: the tracker's environment variable, or longspan."
    )


# As the help, the manual and the web page list them.
GROUPS: dict[str, type[Group]] = {
    "Model": ModelOptions,
    "Tuning": TuningOptions,
    "Data": DataOptions,
    "Preference": PreferenceOptions,
    "Steps": StepsOptions,
    "Optimizer": OptimizerOptions,
    "Length": LengthOptions,
    "Ranks": RanksOptions,
    "Output": OutputOptions,
}


class DatasetOptions(ObjectiveOptions, SeedOptions, DataOptions, HubOptions):
    """For reading and tokenising rows."""


class SamplerOptions(StepsOptions, DataOptions):
    """For dealing rows into steps."""


class BuildOptions(RanksOptions, LengthOptions, OptimizerOptions, SeedOptions, TuningOptions, ModelOptions):
    """For building a model and its optimizer, and running its layers."""

    @property
    def is_tiled(self) -> bool:
        return self.engine == "tiled"

    @property
    def can_offload_weights(self) -> bool:
        return self.is_tiled and self.quant_bits != 8


class WorkloadOptions(PreferenceOptions, BuildOptions, SamplerOptions, DatasetOptions):
    """A model and its rows: all that decides what is computed, and in how much memory."""


class TrainOptions(OutputOptions, WorkloadOptions):
    """What every command that trains takes."""


class SftOptions(TrainOptions):
    """The options as `sft` reads them, and all commands that accept its flags."""


class RlhfOptions(TrainOptions):
    rlhf_type: RlhfType = "dpo"
