"""The options, in groups. The command line, YAML files, `longspan.sft()` and the help all come from these classes.

The largest groups have files of their own. Each function takes the smallest class that has the options it reads. The
classes at the end of this file combine the groups into the options of whole commands.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
)

from longspan.options.data import DataOptions
from longspan.options.group import Group, option
from longspan.options.images import ImageOptions, TowerOptions, ViewOptions
from longspan.options.objectives import CLASSIFYING, OBJECTIVES, REGRESSING, SUPERVISED, ObjectiveSpec
from longspan.options.online import OnlineOptions
from longspan.options.output import OutputOptions
from longspan.options.tuning import TuningOptions
from longspan.options.value_types import (
    LARGEST_FACTOR,
    AttnImpl,
    Dtype,
    Length,
    PathText,
    RankCount,
    RopeScaling,
    Schedule,
    Share,
    Size,
    StepsOrShare,
    Text,
    as_several,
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
    max_model_len: Length | None = option(
        None, "The context length that rope_scaling extends the model to. Default: max_length."
    )
    trust_remote_code: bool = option(False, "Run Python code that comes with the model or its tokenizer.")


class HubOptions(Group):
    use_hf: Literal["auto"] | bool = option(
        "auto", "Which hub to download from. true or auto: Hugging Face. false: ModelScope."
    )


class ModelOptions(HubOptions, WeightsOptions):
    """Which model to load, and how. HubOptions comes first because pydantic lists the last base's fields first."""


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
    tile_size: Literal["auto"] | Length = option(
        "auto",
        "How many tokens a layer processes at once on each device, counted over the whole batch. Smaller tiles need "
        "less memory.",
    )
    offload: Literal["auto", "none", "cpu", "disk"] = option(
        "auto",
        "Where saved activations wait for the backward pass. auto: offload only what does not fit on the device. When "
        "CPU memory is full, the remainder is recomputed (--keep_inputs) or goes to the disk.",
    )
    offload_weights: bool = option(
        False, "Keep the layers' frozen weights in CPU memory, and copy each layer to the GPU just before it runs."
    )
    offload_dir: PathText | None = option(
        None,
        "A folder on a fast local disk. Activations that do not fit in memory go there, rather than being recomputed. "
        "Default: the system's temporary folder, as a last resort.",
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
    keep_inputs: Literal["auto"] | PositiveInt = option(
        "auto",
        "The most layers whose inputs are held at once. The backward pass makes the others again, which takes time and "
        "changes no result. auto: as many as fit without offloading to disk.",
    )
    overlap_groups: Literal["auto"] | PositiveInt = option(
        "auto",
        "Under sequence parallelism, exchange the attention heads in this many groups, each while another is computed. "
        "1: no overlap. auto: the fastest of 1, 2 and 4 when timed on the GPUs, and 1 on a CPU.",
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


# The groups, with the titles and in the order that --help, docs/options.md and the web page use.
GROUPS: dict[str, type[Group]] = {
    "Model": ModelOptions,
    "Tuning": TuningOptions,
    "Data": DataOptions,
    "Images": ImageOptions,
    "Preference": PreferenceOptions,
    "Sampling, GRPO and distillation": OnlineOptions,
    "Classifier": ClassifierOptions,
    "Steps": StepsOptions,
    "Optimizer": OptimizerOptions,
    "Length": LengthOptions,
    "Ranks": RanksOptions,
    "Output": OutputOptions,
}


class DatasetOptions(ClassifierOptions, ObjectiveOptions, SeedOptions, DataOptions, ViewOptions, HubOptions):
    """The options for reading and tokenising rows."""

    @property
    def objective(self) -> ObjectiveSpec:
        if self.rlhf_type or self.task_type != "seq_cls":
            return super().objective
        return REGRESSING if self.problem_type == "regression" else CLASSIFYING


class SamplerOptions(StepsOptions, DataOptions):
    """The options for distributing rows over steps."""


class BuildOptions(
    RanksOptions, LengthOptions, OptimizerOptions, SeedOptions, TuningOptions, ModelOptions, TowerOptions
):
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
