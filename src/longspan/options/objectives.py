"""The table of objectives: what `--rlhf_type` can name, and the facts about each that are needed before torch loads.

The code of each objective is in `longspan/objectives/`. CONTRIBUTING.md says how to add one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from longspan.utils.errors import Refused

REFERENCE_FLAGS = ("ref_model", "ref_adapters")
_LOSS_FLAGS = {"sigmoid": ("label_smoothing",), "simpo": ("label_smoothing", "simpo_gamma")}
_PAIR_LOSSES = ("sigmoid", "ipo", "hinge")
_ONLY_IN_TRL = ("ppo", "rloo", "online_dpo")
_SAMPLING = ("temperature", "top_p", "top_k", "max_completion_length", "log_completions")
_GRPO = (
    *("num_generations", "reward_funcs", "reward_model", "reward_weights", "external_plugins"),
    *("epsilon", "epsilon_high"),
    *("num_iterations", "scale_rewards", "advantage_estimator", "importance_sampling_level", "overlong_filter"),
)


class ObjectiveSpec(NamedTuple):
    implementation: str  # "module:class", in `longspan.objectives`
    flags: tuple[str, ...] = ()  # the options that the objective reads, besides `beta` and the options of its loss type
    loss_types: tuple[str, ...] = ()  # the first is the default
    beta: float = 0.1  # the default of --beta
    learning_rate: float = 1e-4  # the default for an adapter. Full tuning takes a tenth of it
    replies: int = 2  # how many replies one row of the data has
    # Whether the loss compares log-probabilities. Such an objective trains without packing, and without dropout, whose
    # noise would look like a change in the model.
    compares: bool = True
    has_head: bool = False  # whether a head that scores a whole row takes the place of the LM head

    @property
    def samples(self) -> bool:
        """Whether it trains on replies that the model generates during the run."""
        return "max_completion_length" in self.flags

    @property
    def needs_reference(self) -> bool:
        """Whether a reference model scores all rows before training."""
        return "ref_model" in self.flags and not self.samples

    @property
    def row_noun(self) -> str:
        return "prompt" if self.samples else "pair" if self.replies == 2 else "row"


SUPERVISED = ObjectiveSpec("supervised:Supervised", replies=1, compares=False)
CLASSIFYING = SUPERVISED._replace(implementation="classification:Classification", has_head=True)
REGRESSING = CLASSIFYING._replace(implementation="classification:Regression")
OBJECTIVES = {
    # At 1e-4, DPO makes the chosen replies less likely too, and the model stops giving them (docs/performance.md).
    "dpo": ObjectiveSpec("pairs:Paired", ("rpo_alpha", *REFERENCE_FLAGS), _PAIR_LOSSES, learning_rate=1e-5),
    "kto": ObjectiveSpec("kto:Kto", ("desirable_weight", "undesirable_weight", *REFERENCE_FLAGS), ("kto",), replies=1),
    "orpo": ObjectiveSpec("pairs:Paired"),
    "simpo": ObjectiveSpec("pairs:Paired", ("cpo_alpha",), ("simpo",), beta=2.0),
    "cpo": ObjectiveSpec("pairs:Paired", ("cpo_alpha",), (*_PAIR_LOSSES, "simpo")),
    "rm": ObjectiveSpec("reward_pairs:RewardPairs", ("center_rewards_coefficient",), has_head=True),
    "grpo": ObjectiveSpec(
        "grpo:Grpo",
        (*_SAMPLING, *_GRPO, *REFERENCE_FLAGS),
        ("grpo", "dapo", "dr_grpo", "bnpo", "cispo"),
        beta=0.04,
        replies=1,
    ),
    "gkd": ObjectiveSpec(
        "distillation:Distillation",
        (*_SAMPLING, "teacher_model", "lmbda", "sft_alpha"),
        beta=0.5,
        replies=1,
    ),
}


def objective_of(flags: Mapping[str, Any]) -> ObjectiveSpec:
    """The objective of these flags, or of this args.json."""
    return OBJECTIVES.get(str(flags.get("rlhf_type")), SUPERVISED)


def command_for(flags: Mapping[str, Any]) -> str:
    """The command that trains with these flags, or that wrote this args.json."""
    return "rlhf" if flags.get("rlhf_type") else "sft"


def check_objective(given: Mapping[str, Any], command: str) -> None:
    """Refuse an --rlhf_type that `command` cannot train.

    Run this before the other checks. Otherwise a PPO command line would get an error for each of its many unknown
    flags.
    """
    name = str(given.get("rlhf_type")).lower()
    if name in _ONLY_IN_TRL:
        raise Refused(
            f"--rlhf_type {name} is not available here: it takes {', '.join(OBJECTIVES)}. Use TRL's trainer on a "
            "model from longspan.prepare, as examples/grpo.py does. docs/library.md lists the trainers that work."
        )
    if name in OBJECTIVES and OBJECTIVES[name].samples and command == "verify":
        raise Refused(f"`verify` does not sample replies. Leave out --rlhf_type {name}: the layers run as in `sft`.")
    if name in OBJECTIVES and command in ("sft", "pt"):
        raise Refused(f"`sft` does supervised training only. For --rlhf_type {name}, use `longspan rlhf`.")


def objective_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the option values that the objective implies, and refuse any `given` option that contradicts it."""
    if not (name := given.get("rlhf_type")):
        return {}
    spec, asked = OBJECTIVES[name], given.get("loss_type")
    if asked and asked not in spec.loss_types:
        remedy = f"Use {' or '.join(spec.loss_types)}" if spec.loss_types else "Leave it out"
        raise Refused(f"--loss_type {asked} does not go with --rlhf_type {name}. {remedy}.")
    if given.get("loss_scale", "").startswith("all"):
        raise Refused("`rlhf` compares replies, and cannot train on prompts. Leave out --loss_scale all.")
    beta = spec.beta if given.get("beta") is None else given["beta"]
    if (not beta and not spec.samples) or (beta > 1 and "lmbda" in spec.flags):
        raise Refused(f"--beta cannot be {beta:g} with --rlhf_type {name}. Its default is {spec.beta:g}.")
    values = {"loss_type": asked or next(iter(spec.loss_types), None), "beta": beta}
    values |= {"packing": False, "split_turns": False, "lora_dropout": given.get("lora_dropout", 0.0)}
    return values | (_sampling_defaults(given, name) if spec.samples else {})


def _sampling_defaults(given: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A prompt and its replies are one call of the model, so the batch size only counts towards the size of a step."""
    for is_given, flag in (
        (given.get("engine") == "stock", "--engine stock"),
        (given.get("shard", "none") != "none", "--shard or --deepspeed"),
        (given.get("tp_size", 1) > 1, "--tp_size"),
    ):
        if is_given:
            raise Refused(
                f"--rlhf_type {name} samples replies with the tiled engine, from weights that are not divided. Leave "
                f"out {flag}. To save memory, use --tuner_type qlora, --offload_weights true or "
                "--sequence_parallel_size."
            )
    if given.get("temperature") == 0:
        raise Refused("At --temperature 0 every sampled reply would be the same. Use a value such as 0.9.")
    weights = len(given.get("reward_weights", ()))
    rewards = len(given.get("reward_funcs", ())) + bool(given.get("reward_model")) or 1
    if weights not in (0, rewards):
        raise Refused(f"--reward_weights has {weights} values for {rewards} rewards. Give one for each.")
    values = {"temperature": given.get("temperature") or 0.9, "share_prefix": True}
    values |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    if calls := given.get("gradient_accumulation_steps"):
        values["gradient_accumulation_steps"] = calls * given.get("per_device_train_batch_size", 1)
    return values


def idle_objective_options(given: Mapping[str, Any]) -> list[tuple[bool, tuple[str, ...], str]]:
    """Return the rules for `notify_idle` that cover flags which the chosen objective does not read."""
    others = tuple(dict.fromkeys(flag for spec in OBJECTIVES.values() for flag in spec.flags))
    if not (name := given.get("rlhf_type")):
        return [(True, ("beta", "loss_type", *_LOSS_FLAGS["simpo"], *others), "without `rlhf` or --rlhf_type")]
    spec, why = OBJECTIVES[name], f"with --rlhf_type {name}"
    loss_type = given.get("loss_type") or next(iter(spec.loss_types), name)
    used = (*spec.flags, *_LOSS_FLAGS.get(loss_type, ()))
    return [
        (True, ("packing", "split_turns"), f"{why}, where a row is a prompt with its replies"),
        (True, tuple(x for x in (*others, "simpo_gamma") if x not in (*used, *REFERENCE_FLAGS)), why),
        ("ref_model" not in used, REFERENCE_FLAGS, f"{why}, which uses no reference model"),
        (given.get("beta") == 0, REFERENCE_FLAGS, "with --beta 0"),
        (spec.samples, ("share_prefix",), f"{why}, where a prompt is always shared by its replies"),
        (spec.has_head, ("beta",), why),
        ("label_smoothing" not in used, ("label_smoothing",), f"on the {loss_type} loss"),
    ]
