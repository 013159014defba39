"""The form's Objective list. It stands for two options, since a classifier is a --task_type and not an --rlhf_type."""

import re
from collections.abc import Mapping
from typing import Any

from longspan.options.objectives import OBJECTIVES, ObjectiveSpec, objective_of
from longspan.options.schema import SftOptions

OBJECTIVE, TASK = "rlhf_type", "task_type"
LABEL = "Objective (--rlhf_type, --task_type)"

_CLASSIFIER = "seq_cls"
_LABELS = {
    "": "sft: the data's replies",
    "dpo": "dpo: preference pairs",
    "kto": "kto: good and bad replies",
    "orpo": "orpo: preference pairs",
    "simpo": "simpo: preference pairs",
    "cpo": "cpo: preference pairs",
    "rm": "rm: a reward model",
    "grpo": "grpo: rewards for its replies",
    "gkd": "gkd: distillation",
    _CLASSIFIER: "seq_cls: a classifier",
}
CHOICES = [(_LABELS.get(name, name), name) for name in ("", *OBJECTIVES, _CLASSIFIER)]
_COMMAND = re.compile(r"`longspan (sft|rlhf)(?: --(?:rlhf|task)_type (\w+))?`")


def to_choice(options: Mapping[str, Any]) -> str:
    return options.get(OBJECTIVE) or (_CLASSIFIER if options.get(TASK) == _CLASSIFIER else "")


def from_choice(choice: str | None) -> dict[str, str | None]:
    return {OBJECTIVE: None, TASK: choice} if choice == _CLASSIFIER else {OBJECTIVE: choice or None}


def spec_of(options: Mapping[str, Any]) -> ObjectiveSpec:
    """The objective of a form's options, or of a checkpoint's args.json."""
    return SftOptions(task_type="seq_cls").objective if to_choice(options) == _CLASSIFIER else objective_of(options)


def advised_in(message: str) -> list[str]:
    """The objectives that a command's message advises, by naming a command such as `longspan rlhf`."""
    return list(dict.fromkeys(map(_name, _COMMAND.finditer(message))))


def with_objectives(message: str) -> str:
    """Replace each training command in `message` by the choice on the page that does the same."""
    return _COMMAND.sub(lambda found: f"the Objective {_name(found)}", message)


def _name(found: re.Match[str]) -> str:
    return found[2] or ("dpo" if found[1] == "rlhf" else "sft")
