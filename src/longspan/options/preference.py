"""The options of `rlhf`: which objective takes which, and the defaults that follow from it."""

from typing import Any

from longspan.options.schema import PreferenceOptions, WorkloadOptions
from longspan.utils.errors import Refused

_LOSS_TYPES: dict[str, tuple[str | None, ...]] = {  # the first is the default
    "dpo": ("sigmoid", "ipo", "hinge"),
    "cpo": ("sigmoid", "ipo", "hinge", "simpo"),
    "simpo": ("simpo",),
    "kto": ("kto",),
    "orpo": (None,),
}
_ELSEWHERE = ("grpo", "ppo", "gkd", "rm", "rloo", "online_dpo")


def check_rlhf_type(given: object) -> None:
    """Before the other flags, many of which such a command has and we lack."""
    if str(given).lower() in _ELSEWHERE:
        raise Refused(
            f"--rlhf_type {given} is not available here: it takes {', '.join(_LOSS_TYPES)}. TRL's trainers run on a "
            "prepared model. examples/grpo.py shows that for GRPOTrainer, and docs/library.md says which others do."
        )


def preference_defaults(options: WorkloadOptions) -> dict[str, Any]:
    """The values that follow from `rlhf_type`, after checking the others against it."""
    if not (kind := options.rlhf_type):
        return {}
    allowed = _LOSS_TYPES[kind]
    if options.loss_type and options.loss_type not in allowed:
        remedy = f"Use {' or '.join(filter(None, allowed))}" if allowed[0] else "Leave it out"
        raise Refused(f"--loss_type {options.loss_type} does not go with --rlhf_type {kind}. {remedy}.")
    if options.loss_scale.startswith("all"):
        raise Refused("Preference tuning compares replies, and cannot train on prompts. Leave out --loss_scale all.")
    values = {"loss_type": options.loss_type or allowed[0], "beta": options.beta or (2.0 if kind == "simpo" else 0.1)}
    values |= {"packing": False, "split_turns": False}
    return values if "lora_dropout" in options.model_fields_set else values | {"lora_dropout": 0.0}


def idle_preference_options(options: WorkloadOptions) -> list[tuple[bool, tuple[str, ...], str]]:
    """Whether some options are switched off, which, and why."""
    if not (kind := options.rlhf_type):
        return [(True, tuple(PreferenceOptions.model_fields), "without `rlhf` or --rlhf_type")]
    loss_type, why = options.loss_type or _LOSS_TYPES[kind][0], f"with --rlhf_type {kind}"
    return [
        (True, ("packing", "split_turns"), f"{why}, where a row is a prompt with its replies"),
        (kind != "dpo", ("rpo_alpha",), why),
        (kind not in ("cpo", "simpo"), ("cpo_alpha",), why),
        (kind != "kto", ("desirable_weight", "undesirable_weight"), why),
        (not options.has_reference, ("ref_model", "ref_adapters"), f"{why}, which has no reference"),
        (loss_type != "simpo", ("simpo_gamma",), why),
        (loss_type not in ("sigmoid", "simpo"), ("label_smoothing",), f"on the {loss_type or kind} loss"),
    ]
