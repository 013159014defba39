"""Decides whether a model is loaded as a classifier or a reward model, and with which classes.

Both are transformers' `ForSequenceClassification`: the decoder with a linear head called `score`. A new head starts at
zero, so that every class starts equally likely, in any layout of the ranks.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedConfig

from longspan.models.adapter_files import read_tensors
from longspan.models.source import SCORE, Source
from longspan.options.heads import (
    AS_CLASSIFIER,
    AS_REWARD_MODEL,
    REGRESSION,
    SINGLE,
    TRAINS_CLASSIFIER,
    TRAINS_REWARD_MODEL,
    is_reward_model,
)
from longspan.options.schema import WorkloadOptions
from longspan.runs.names import ARGUMENTS
from longspan.runs.stored import read_checkpoint_json
from longspan.utils.errors import Refused
from longspan.utils.text import some


class Outputs(NamedTuple):
    """What the numbers that a head computes stand for."""

    size: int
    problem_type: str | None  # None for a reward model
    names: list[str]  # empty unless they are classes

    @classmethod
    def of(cls, size: int, problem_type: str | None, names: list[str]) -> "Outputs":
        """Fill in what a record leaves out. transformers calls a class without a name LABEL_0, and the data 0."""
        problem_type = problem_type or (SINGLE if size > 1 else None)
        names = [name.removeprefix("LABEL_") for name in names] or [str(at) for at in range(size)]
        return cls(size, problem_type, [] if problem_type in (None, REGRESSION) else names)

    @property
    def flags(self) -> dict[str, Any]:
        task = AS_CLASSIFIER if self.problem_type else AS_REWARD_MODEL
        return task | {"num_labels": self.size, "problem_type": self.problem_type, "class_names": self.names}

    def __str__(self) -> str:
        if self.names:
            return f"a classifier for {self.problem_type} with the classes {some(self.names, 10)}"
        return f"a regression model with --num_labels {self.size}" if self.problem_type else "a reward model"


def with_head(source: Source, options: WorkloadOptions, trains: bool = True) -> tuple[Source, dict[str, Any]]:
    """Return `source` with the head that the objective needs or that the model has, and the options that describe it.

    `source.config` is changed in place.
    """
    stored = _of_config(source.config) if source.is_classifier else None
    adapted = _of_adapter(Path(options.adapters)) if options.adapters else None
    has, is_wanted = adapted or stored, trains and options.objective.has_head
    if not (has or is_wanted):
        return source, {}
    if options.adapters and not adapted:
        raise Refused(
            f"The adapter in {options.adapters} is of a language model, and has no `score` head. "
            "Merge it with `longspan export`, and give the result as --model."
        )
    if has and trains and not (is_wanted and _is_within(options, has)):
        way = f"{TRAINS_CLASSIFIER} on those labels" if has.problem_type else TRAINS_REWARD_MODEL
        raise Refused(
            f"{options.adapters or source.name} is {has}, which this run does not train. "
            f"Train it further with {way}, or start from a language model."
        )
    if type(source.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise Refused(
            f"transformers has no classifier for {source.config.model_type} models, so nothing could load the result. "
            "Use another family, such as Qwen or Llama."
        )
    outputs = has or _asked(options)
    _write(outputs, source.config)
    pad = None if source.tokenizer is None else source.tokenizer.pad_token_id
    if not stored and pad in range(source.text.vocab_size):  # transformers finds the end of a padded row by it
        source.text.pad_token_id = pad
    return replace(source, has_new_head=not stored), outputs.flags


def _asked(options: WorkloadOptions) -> Outputs:
    if is_reward_model(options):
        return Outputs(1, None, [])
    size = len(options.class_names) or options.num_labels or (1 if options.problem_type == REGRESSION else 2)
    return Outputs.of(size, options.problem_type or (SINGLE if size > 1 else REGRESSION), options.class_names)


def _is_within(options: WorkloadOptions, has: Outputs) -> bool:
    """Whether the head can go on training with `options`. The new data need not have every class."""
    if is_reward_model(options) or not has.problem_type:
        return is_reward_model(options) and not has.problem_type
    fits = set(options.class_names) <= set(has.names) if options.class_names else options.num_labels in (None, has.size)
    return fits and options.problem_type in (None, has.problem_type)


def _of_config(config: PreTrainedConfig) -> Outputs:
    names = [str(name) for _, name in sorted((config.id2label or {}).items())]
    return Outputs.of(config.num_labels, config.problem_type, names)


def _of_adapter(folder: Path) -> Outputs | None:
    if read_checkpoint_json(folder / "adapter_config.json").get("task_type") != "SEQ_CLS":
        return None
    saved = read_checkpoint_json(folder / ARGUMENTS)
    size = next((len(x) for key, x in read_tensors(str(folder)).items() if key.endswith(f".{SCORE}")), None)
    return Outputs.of(size, saved.get("problem_type"), saved.get("class_names") or []) if size else None


def _write(outputs: Outputs, config: Any) -> None:
    config.architectures = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__]
    config.id2label = dict(enumerate(outputs.names or (f"LABEL_{at}" for at in range(outputs.size))))
    config.label2id = {name: at for at, name in config.id2label.items()}
    config.problem_type = outputs.problem_type
