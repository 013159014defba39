"""The options, in groups. The command line, YAML files, `longspan.sft()` and the help all come from these classes.

Each function takes the smallest class that has the options it reads. The classes at the end of this file combine the
groups into the options of whole commands.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)

from longspan.options.group import Group, option
from longspan.options.objectives import CLASSIFYING, OBJECTIVES, REGRESSING, SUPERVISED, ObjectiveSpec
from longspan.options.online import OnlineOptions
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

ROWS_PER_STEP = 16


class WeightsOptions(Group):
    model: PathText = option("", "Hub id or folder of a causal language model. Required.")
    model_revision: PathText | None = option(
        None, "The model's branch, tag or commit on the hub. Checkpoints record the commit."
    )
    torch_dtype: Dtype = option(
        "auto",
        "Dtype of weights and activations. auto: bfloat16 on a GPU (float16 if it lacks bfloat16), float32 on a CPU.",
    )
    attn_impl: AttnImpl = option(
        "auto",
        "Attention kernel. auto: the fastest that passes a self-check. sdpa: the first of PyTorch's built-in kernels "
        "that passes it.",
    )
    rope_scaling: RopeScaling | None = option(
        None,
        "How to stretch RoPE positions to max_model_len, for rows beyond the model's context length: a method, or "
        "RoPE parameters as JSON. none: allow longer rows without scaling.",
    )
    max_model_len: PositiveInt | None = option(
        None, "The context length that rope_scaling extends the model to. Default: max_length."
    )
    trust_remote_code: bool = option(False, "Run Python code that comes with the model or its tokenizer.")


class HubOptions(Group):
    use_hf: Literal["auto"] | bool = option(
        "auto", "Which hub to download from. true or auto: Hugging Face. false: ModelScope."
    )


class ModelOptions(HubOptions, WeightsOptions):
    """Which model to load, and how. HubOptions comes first because pydantic lists the last base's fields first."""


class TuningOptions(Group):
    tuner_type: Literal["lora", "qlora", "full"] = option(
        "lora", "What to train. lora: a LoRA adapter. qlora: a LoRA adapter on 4-bit weights. full: every weight."
    )
    adapters: PathText | None = option(
        None,
        "The adapter to load: a checkpoint, a run's folder or a PEFT adapter. Training continues from its weights "
        "with a new optimizer.",
    )
    lora_rank: PositiveInt = option(8, "Rank of the LoRA matrices.")
    lora_alpha: Annotated[int, Field(gt=0, le=2**62)] | Factor = option(
        32, "The LoRA adapter's output is scaled by lora_alpha / lora_rank."
    )
    lora_dropout: Share = option(0.05, "Dropout on the adapter's input. In `rlhf` the default is 0.")
    target_modules: Several = option(
        ["all-linear"], "Modules that get a LoRA adapter. all-linear: every linear layer except the output head."
    )
    target_parameters: Several = option(
        [],
        "Parameters that get a LoRA adapter, for experts that are stacked in one tensor, such as "
        "experts.gate_up_proj. Needs --lora_dropout 0.",
    )
    modules_to_save: Several = option([], "Modules to train in full and save with the adapter, such as lm_head.")
    use_rslora: bool = option(
        False, "Scale the adapter by lora_alpha / sqrt(lora_rank), not by lora_alpha / lora_rank (rsLoRA)."
    )
    use_dora: bool = option(False, "Also train a magnitude vector for each adapted layer (DoRA).")
    quant_method: Annotated[Literal["bnb"], spelled(bitsandbytes="bnb")] = option(
        "bnb", "The library that quantises the weights. Only bitsandbytes is supported."
    )
    quant_bits: Annotated[Literal[4, 8], spelled(**{"4": 4, "8": 8})] | None = option(
        None, "Quantise the layers' frozen weights to this many bits. --tuner_type qlora implies 4."
    )
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = option("nf4", "The number format of 4-bit weights.")
    bnb_4bit_use_double_quant: bool = option(
        True, "Also quantise the scales of 4-bit weights, which saves a little more memory."
    )
    quant_experts: bool = option(
        True,
        "When quantising to 4 bits, include the stacked experts of a mixture-of-experts model, and not only its "
        "linear layers.",
    )
    use_galore: bool = option(
        False,
        "Save memory in full tuning with GaLore, which keeps optimizer state only for low-rank projections of the "
        "layers' matrices.",
    )
    galore_rank: PositiveInt = option(128, "Rank of GaLore's projections.")
    galore_update_proj_gap: PositiveInt = option(50, "Recompute GaLore's projections every this many steps.")
    galore_scale: Factor = option(1.0, "Multiply GaLore's projected updates by this factor.")


class DataOptions(Group):
    dataset: Several = option(
        [],
        "The training data: files, folders, patterns or hub ids, as NAME[:SUBSET][#N]. #N samples or repeats the rows "
        "to get N of them. Required.",
    )
    interleave_prob: Annotated[list[Factor], BeforeValidator(as_several)] = option(
        [], "One weight for each data set, which sets its share of the training rows. Default: use all rows of each."
    )
    stopping_strategy: Literal["first_exhausted", "all_exhausted"] = option(
        "first_exhausted",
        "With interleave_prob, whether an epoch ends when the first data set is used up, or when all are.",
    )
    join_files: bool = option(
        False, "Join the files of each folder or pattern into one document, with each file's path as a heading."
    )
    val_dataset: Several = option(
        [], "The validation data: files, folders, patterns or hub ids, written as for --dataset."
    )
    split_dataset_ratio: Share = option(
        0.0, "Share of the training rows to hold out for validation. Use either this or val_dataset."
    )
    split_by: Literal["document", "record", "group"] = option(
        "document",
        "Which rows split_dataset_ratio keeps together, so that they are all trained on or all held out: rows about "
        "one document, rows from one record, or a group of rows with a shared prefix.",
    )
    columns: Annotated[dict[Text, Text], BeforeValidator(from_json)] | None = option(
        None,
        'Map the data\'s columns to roles, such as {"body": "context", "notes": "_"}. Columns with the same role are '
        "joined, and the role _ drops a column.",
    )
    ignore_unused_text: bool = option(
        False, "Go on if a row holds text that would be neither in its prompt nor trained on. Default: refuse the row."
    )
    media_dir: PathText | None = option(
        None, "The folder that holds the files which rows name. Default: the data file's own folder."
    )
    system: Text | None = option(None, "System prompt for conversations that have none, or a .txt file that holds it.")
    chat_template: PathText | None = option(
        None, "A Jinja file to use in place of the model's chat template. plain: write the messages as plain text."
    )
    use_chat_template: bool = option(
        True, "Format conversations with the chat template. false: write them as plain text, as `pt` does."
    )
    enable_thinking: bool | None = option(
        None, "Switch reasoning on or off in the chat template. Default: the template's own setting."
    )
    split_turns: bool = option(
        False,
        "Make one row for each reply in a conversation, so that earlier replies are trained with their reasoning, "
        "which some chat templates remove.",
    )
    max_length: PositiveInt | None = option(
        None, "The most tokens that a row may have. Default: the model's context length."
    )
    truncation_strategy: Literal["error", "delete", "left", "right", "middle", "split"] = option(
        "error",
        "What to do with a row over max_length. error: refuse to run. delete: drop the row. left, right, middle: cut "
        "that part of its prompt. split: divide plain text into several rows.",
    )
    packing: bool = option(
        False, "Join rows into packs of up to max_length tokens. Rows in a pack do not attend to each other."
    )
    share_prefix: bool = option(
        True, "When rows in a step start with the same tokens, compute that prefix only once. Gradients stay exact."
    )
    group_by_prefix: Literal["auto"] | bool = option(
        "auto",
        "Put rows that share a long prefix into the same step. auto: only if that saves at least a third of the work.",
    )
    loss_scale: LossScale = option(
        "default",
        "Which tokens count in the loss. default: all replies. last_round: the last reply. all: all text. "
        "ignore_empty_think leaves out empty think blocks.",
    )
    dataset_shuffle: bool = option(True, "Shuffle the training rows in each epoch.")
    strict: bool = option(
        True, "Stop with an error at a broken row. false: skip such rows and report how many there were."
    )
    dataset_encoding: Annotated[str, AfterValidator(checked_encoding)] | None = option(
        None, "The encoding of files that are not Unicode, such as gb18030 or cp1252."
    )
    dataset_num_proc: PositiveInt | None = option(
        None, "Number of threads for tokenising. Default: one for each core, up to 8."
    )
    dataset_cache_dir: PathText | None = option(
        None,
        "The folder for the cache of tokenised data. Default: $LONGSPAN_CACHE, or longspan in $XDG_CACHE_HOME or "
        "~/.cache.",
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
    rlhf_type: RlhfType | None = option(None, "The objective that `rlhf` trains with. Default: dpo.")

    @property
    def objective(self) -> ObjectiveSpec:
        return OBJECTIVES[self.rlhf_type] if self.rlhf_type else SUPERVISED


class PreferenceOptions(ObjectiveOptions):
    beta: Annotated[float, Field(ge=0, le=LARGEST_FACTOR)] | None = option(
        None,
        "Scale of the rewards in the preference loss. For orpo, the weight of the odds-ratio term; for grpo, of the KL "
        "penalty; for gkd, the mix from forward KL (0) to reverse KL (1). Default: 0.1; simpo 2, grpo 0.04, gkd 0.5.",
    )
    loss_type: Literal["sigmoid", "ipo", "hinge", "simpo", "kto", "grpo", "dapo", "dr_grpo", "bnpo", "cispo"] | None = (
        option(
            None,
            "The loss function. For dpo and cpo: sigmoid (the default), ipo or hinge. For grpo: grpo (the default), "
            "dapo, dr_grpo, bnpo or cispo.",
        )
    )
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = option(
        0.0, "Share of the preference pairs that are assumed to be labelled the wrong way round."
    )
    rpo_alpha: NonNegativeFloat | None = option(
        None, "For dpo: weight of an added cross-entropy (NLL) loss on the chosen replies."
    )
    cpo_alpha: NonNegativeFloat = option(
        1.0, "For cpo and simpo: weight of an added cross-entropy (NLL) loss on the chosen replies. 0 gives pure SimPO."
    )
    simpo_gamma: NonNegativeFloat = option(
        1.0, "For simpo: the target margin between the rewards of the chosen and the rejected reply."
    )
    desirable_weight: NonNegativeFloat = option(1.0, "For kto: weight of the rows whose label is true.")
    undesirable_weight: NonNegativeFloat = option(1.0, "For kto: weight of the rows whose label is false.")
    center_rewards_coefficient: NonNegativeFloat | None = option(
        None, "For rm: weight of an added loss that keeps the rewards centred on 0, such as 0.01."
    )
    ref_model: PathText | None = option(
        None,
        "The frozen reference model that dpo, kto and grpo compare against. Default: the model as it is when the run "
        "starts.",
    )
    ref_adapters: PathText | None = option(
        None, "An adapter to load on the reference model. Default: the value of --adapters, unless --ref_model is set."
    )


class ClassifierOptions(Group):
    task_type: Literal["causal_lm", "seq_cls"] = option(
        "causal_lm", "causal_lm: train the model to write replies. seq_cls: train it to predict each row's `label`."
    )
    num_labels: Annotated[int, Field(gt=0, le=2**20)] | None = option(
        None, "The number of classes, or of numbers to predict. Default: as many as the data has."
    )
    problem_type: Literal["single_label_classification", "multi_label_classification", "regression"] | None = option(
        None, "Whether a row has one class, any number of classes, or numbers to predict. Default: as its label shows."
    )
    class_names: Annotated[list[Annotated[str, BeforeValidator(str)]], BeforeValidator(as_several)] = option(
        [], "The names of the classes, in the order of the model's outputs. Default: the data's labels, sorted."
    )


class BatchOptions(Group):
    num_train_epochs: Annotated[float, Field(gt=0, le=10**15)] = option(
        3.0,
        "Passes over the training data. If you do not set this and the data has fewer than 34 rows, `sft` makes up to "
        "10 passes.",
    )
    max_steps: Annotated[int, Field(gt=0, lt=2**63)] | None = option(
        None, "Total number of optimizer steps. Overrides num_train_epochs."
    )
    per_device_train_batch_size: PositiveInt = option(1, "Training rows in one forward pass.")
    per_device_eval_batch_size: PositiveInt = option(1, "Validation rows in one forward pass.")
    gradient_accumulation_steps: PositiveInt | None = option(
        None,
        "Batches in each optimizer step. Default: enough for 16 rows in a step, or fewer rows on a small data set.",
    )

    @property
    def rows_per_step(self) -> int:
        """The rows that one data-parallel group trains on in one optimizer step."""
        return self.per_device_train_batch_size * (self.gradient_accumulation_steps or 1)


class SeedOptions(Group):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = option(42, "Seed of initialisation, data order and dropout.")
    data_seed: Annotated[int, Field(ge=0, lt=2**32)] | None = option(
        None, "A separate seed for shuffling, sampling and the validation split. Default: the value of --seed."
    )

    @property
    def seed_of_data(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed


class StepsOptions(SeedOptions, BatchOptions):
    """The number of steps, the rows in each step, and the seeds that set their order."""


class OptimizerOptions(Group):
    optim: Annotated[
        Literal["adamw", "adamw_8bit", "sgd"],
        spelled(adamw_bnb_8bit="adamw_8bit", adamw_torch="adamw", adamw_torch_fused="adamw"),
    ] = option("adamw", "The optimizer. adamw_8bit keeps its state in 8 bits. sgd has no momentum.")
    learning_rate: Annotated[float, Field(ge=0, le=LARGEST_FACTOR)] | None = option(
        None, "Peak learning rate. Default: 1e-4, or 1e-5 for full tuning; for dpo, a tenth of that."
    )
    lr_scheduler_type: Schedule = option("cosine", "The learning-rate schedule, named as in transformers.")
    lr_scheduler_kwargs: Annotated[dict[Text, Any], BeforeValidator(from_json)] | None = option(
        None, 'Settings of the learning-rate schedule, such as {"min_lr": 1e-6} for cosine_with_min_lr.'
    )
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = option(
        0.0, "Share of the steps over which the learning rate rises to its peak."
    )
    warmup_steps: StepsOrShare = option(
        0,
        "Number of steps over which the learning rate rises to its peak. A value below 1 is a share of all steps. "
        "Overrides warmup_ratio.",
    )
    weight_decay: NonNegativeFloat = option(0.1, "Weight decay of matrices. Biases and norms have none.")
    adam_beta1: Share = option(0.9, "AdamW's decay rate for its running mean of the gradient.")
    adam_beta2: Share = option(0.95, "AdamW's decay rate for its running mean of the squared gradient.")
    adam_epsilon: Annotated[float, Field(ge=1e-30, le=1)] = option(
        1e-8, "The small number that AdamW adds to its denominator, to avoid dividing by zero."
    )
    router_aux_loss_coef: NonNegativeFloat = option(
        0.0, "Weight of the load-balancing loss of a mixture-of-experts model."
    )
    max_grad_norm: NonNegativeFloat = option(1.0, "Clip the gradient to this norm. 0 turns clipping off.")


class LengthOptions(Group):
    engine: Literal["tiled", "stock"] = option(
        "tiled",
        "tiled: run each layer tile by tile, to save memory. stock: run the unmodified model with gradient "
        "checkpointing, for comparison.",
    )
    tile_size: Literal["auto"] | PositiveInt = option(
        "auto",
        "How many tokens a layer processes at once on each device, counted over the whole batch. Smaller tiles need "
        "less memory.",
    )
    offload: Literal["auto", "none", "cpu", "disk"] = option(
        "auto",
        "Where saved activations wait for the backward pass. auto: offload only what does not fit on the device. When "
        "CPU memory is full, the remainder goes to the disk.",
    )
    offload_weights: bool = option(
        False, "Keep the layers' frozen weights in CPU memory, and copy each layer to the GPU just before it runs."
    )
    offload_dir: PathText | None = option(
        None,
        "The folder for offloaded activations, ideally on a fast local disk. Default: the system's temporary folder.",
    )
    keep_attention: Literal["auto"] | bool = option(
        "auto",
        "Keep attention's outputs for the backward pass. false: recompute them, which is slower but halves the saved "
        "activations.",
    )
    stream_kv: Literal["auto"] | bool = option(
        "auto",
        "Also offload the current layer's keys and values, and read them back in pieces. auto: only if they do not "
        "fit on the device.",
    )
    keep_layers: Literal["auto"] | NonNegativeFloat = option(
        "auto",
        "How many layers keep all their activations, so that the backward pass need not recompute them. auto: as many "
        "as fit in spare memory.",
    )
    use_liger_kernel: Literal["auto"] | bool = option(
        "auto",
        "Use Liger's norm, SwiGLU, RoPE and loss kernels. auto: on a GPU, if they are installed and pass a self-check.",
    )
    device_memory: Size | None = option(
        None, "Memory to plan for on each device, such as 24GiB. Default: what is free."
    )
    host_memory: Size | None = option(
        None, "CPU memory (RAM) to plan for on each GPU machine, such as 256GiB. Default: what is free."
    )


class RanksOptions(Group):
    sequence_parallel_size: RankCount = option(
        1, "Number of devices that each row is split among (sequence parallelism). Any number works with any model."
    )
    sequence_parallel_mode: Literal["auto", "ulysses", "gather"] = option(
        "auto",
        "How the devices that share a row compute attention. ulysses: each gets all tokens for some of the heads. "
        "gather: each gets all keys and values. auto: the best mix of the two.",
    )
    tp_size: RankCount = option(
        1,
        "Number of devices that each layer's attention heads and MLP are split among (tensor parallelism). It must "
        "divide the number of key/value heads.",
    )
    shard: Literal["none", "optimizer", "full"] = option(
        "none",
        "What to shard across the devices. optimizer: the optimizer's state and the gradients (ZeRO-2). full: the "
        "weights too (ZeRO-3).",
    )
    offload_optimizer: bool = option(
        False, "Keep the optimizer's state and any shards in CPU memory, and run the optimizer step on the CPU."
    )
    ddp_timeout: Annotated[int, Field(gt=0, lt=2**31)] = option(
        600, "End the job if one of its processes makes no progress for this many seconds."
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
    add_version: bool = option(True, "Write the run into a new subfolder of output_dir, named like v0-<time>.")
    logging_steps: PositiveInt = option(5, "Log every this many steps. The first and last steps are always logged.")
    save_strategy: Strategy = option(
        "steps", "When to save checkpoints. steps: every save_steps. epoch: after each epoch. no: only at the end."
    )
    save_steps: PositiveInt = option(500, "Save a checkpoint every this many steps, and after the last step.")
    save_minutes: NonNegativeFloat = option(
        30.0,
        "Save an extra checkpoint after this many minutes without one. The next checkpoint replaces it. 0 turns this "
        "off.",
    )
    eval_strategy: Strategy | None = option(
        None,
        "When to validate. steps: every eval_steps. epoch: after each epoch. no: never. Default: follow save_strategy.",
    )
    eval_steps: PositiveInt | None = option(
        None, "Validate every this many steps, and after the last step. Default: save_steps."
    )
    eval_on_start: bool = option(False, "Also validate before the first step.")
    metric_for_best_model: Text = option(
        "loss", "The validation metric that decides which checkpoint is the best. For grpo it is reward."
    )
    greater_is_better: bool | None = option(
        None, "Whether a higher metric_for_best_model is better. Default: true, unless the metric is a loss."
    )
    load_best_model_at_end: bool = option(False, "Give the best checkpoint as the run's result, and not the last.")
    early_stop_interval: NonNegativeInt | None = option(
        None, "End the run after this many consecutive validations without a new best result. 0 turns this off."
    )
    save_total_limit: PositiveInt | None = option(
        None, "The most checkpoints to keep. The newest and the best are never deleted."
    )
    save_only_model: bool = option(
        False, "Save checkpoints without the optimizer's state. A run cannot be resumed from them."
    )
    resume_from_checkpoint: PathText | None = option(
        None, "The checkpoint folder to resume from. auto: the newest checkpoint under output_dir."
    )
    allow_changed_data: bool = option(
        False, "Resume even if the training data has changed since the checkpoint was saved."
    )
    report_to: Annotated[list[Tracker], BeforeValidator(as_list)] = option(
        ["tensorboard"], "The trackers that receive the logged metrics, which are always written to logging.jsonl too."
    )
    run_name: Text | None = option(None, "The run's name in wandb, SwanLab or MLflow. Default: its folder.")
    project: Text | None = option(
        None,
        "The project in wandb or SwanLab, or the experiment in MLflow. Default: the tracker's environment variable, "
        "or longspan.",
    )


# The groups, with the titles and in the order that --help, docs/options.md and the web page use.
GROUPS: dict[str, type[Group]] = {
    "Model": ModelOptions,
    "Tuning": TuningOptions,
    "Data": DataOptions,
    "Preference": PreferenceOptions,
    "Sampling, GRPO and distillation": OnlineOptions,
    "Classifier": ClassifierOptions,
    "Steps": StepsOptions,
    "Optimizer": OptimizerOptions,
    "Length": LengthOptions,
    "Ranks": RanksOptions,
    "Output": OutputOptions,
}


class DatasetOptions(ClassifierOptions, ObjectiveOptions, SeedOptions, DataOptions, HubOptions):
    """The options for reading and tokenising rows."""

    @property
    def objective(self) -> ObjectiveSpec:
        if self.rlhf_type or self.task_type != "seq_cls":
            return super().objective
        return REGRESSING if self.problem_type == "regression" else CLASSIFYING


class SamplerOptions(StepsOptions, DataOptions):
    """The options for distributing rows over steps."""


class BuildOptions(RanksOptions, LengthOptions, OptimizerOptions, SeedOptions, TuningOptions, ModelOptions):
    """The options for building a model and its optimizer, and for running its layers."""

    @property
    def is_tiled(self) -> bool:
        return self.engine == "tiled"

    @property
    def can_offload_weights(self) -> bool:
        return self.is_tiled and self.quant_bits != 8


class WorkloadOptions(OnlineOptions, PreferenceOptions, BuildOptions, SamplerOptions, DatasetOptions):
    """The model and data options together: everything that decides what is computed and how much memory it takes."""

    @property
    def replies_per_row(self) -> int:
        """How many replies one row of the data counts as in the batch size."""
        return self.num_generations if "num_generations" in self.objective.flags else 1


class TrainOptions(OutputOptions, WorkloadOptions):
    """The options that every training command takes."""


class SftOptions(TrainOptions):
    """The options of `sft`, which the commands that accept its flags use too."""


class RlhfOptions(TrainOptions):
    rlhf_type: RlhfType = "dpo"
