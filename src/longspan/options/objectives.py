"""The table of objectives: what `--rlhf_type` can name, and the facts about each that are needed before torch loads.

The code of each objective is in `longspan/objectives/`. CONTRIBUTING.md says how to add one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from longspan.utils.errors import Refused

REFERENCE_FLAGS = ("ref_model", "ref_adapters")
_LOSS_FLAGS = {"sigmoid": ("label_smoothing",), "simpo": ("label_smoothing", "simpo_gamma")}
_PAIR_LOSSES = ("sigmoid", "ipo", "hinge")
_ONLY_IN_TRL = ("grpo", "ppo", "gkd", "rloo", "online_dpo")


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
    def needs_reference(self) -> bool:
        return "ref_model" in self.flags

    @property
    def row_noun(self) -> str:
        return "pair" if self.replies == 2 else "row"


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
}


def command_for(flags: Mapping[str, Any]) -> str:
    """The command that trains with these flags, or that wrote this args.json."""
    return "rlhf" if flags.get("rlhf_type") else "sft"


def check_objective(given: Mapping[str, Any], command: str) -> None:
    """Refuse an --rlhf_type that `command` cannot train.

    Run this before the other checks. Otherwise a GRPO command line would get an error for each of its many unknown
    flags.
    """
    name = str(given.get("rlhf_type")).lower()
    if name in _ONLY_IN_TRL:
        raise Refused(
            f"--rlhf_type {name} is not available here: it takes {', '.join(OBJECTIVES)}. Use TRL's trainer on a "
            "model from longspan.prepare, as examples/grpo.py does. docs/library.md lists the trainers that work."
        )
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
        raise Refused("Preference tuning compares replies, and cannot train on prompts. Leave out --loss_scale all.")
    values = {"loss_type": asked or next(iter(spec.loss_types), None), "beta": given.get("beta") or spec.beta}
    return values | {"packing": False, "split_turns": False, "lora_dropout": given.get("lora_dropout", 0.0)}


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
        (spec.has_head, ("beta",), why),
        (not spec.needs_reference, REFERENCE_FLAGS, f"{why}, which uses no reference model"),
        ("label_smoothing" not in used, ("label_smoothing",), f"on the {loss_type} loss"),
    ]
