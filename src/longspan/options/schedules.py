"""Checks the keys and values of --lr_scheduler_kwargs, because transformers silently ignores some wrong keys."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from longspan.options.schema import OptimizerOptions

_Part = Annotated[float, Field(ge=0, le=1)]  # a fraction of the peak learning rate
_Curve = Literal["linear", "cosine", "1-sqrt"]
_WITH_MIN_LR = {"min_lr": NonNegativeFloat, "min_lr_rate": _Part, "num_cycles": PositiveFloat}
_KEYS: dict[str, dict[str, Any]] = {
    "cosine": {"num_cycles": PositiveFloat},
    "cosine_with_restarts": {"num_cycles": PositiveInt},
    "polynomial": {"lr_end": NonNegativeFloat, "power": PositiveFloat},
    "inverse_sqrt": {"timescale": PositiveInt},
    "cosine_with_min_lr": _WITH_MIN_LR,
    "cosine_warmup_with_min_lr": _WITH_MIN_LR | {"warmup_lr_rate": _Part},
    "warmup_stable_decay": {
        "num_decay_steps": PositiveInt,
        "warmup_type": _Curve,
        "decay_type": _Curve,
        "min_lr_ratio": _Part,
        "num_cycles": PositiveFloat,
    },
}


def schedule_arguments(options: OptimizerOptions) -> dict[str, Any]:
    """Return the keyword arguments for transformers' `get_scheduler`. Check `schedule_problems` first.

    The values are converted to their types, because YAML reads 1e-6 as text.
    """
    kinds = _KEYS.get(options.lr_scheduler_type, {})
    return {key: _checked(kinds[key], value) for key, value in (options.lr_scheduler_kwargs or {}).items()}


def schedule_problems(options: OptimizerOptions, peak_rate: float) -> Iterator[str]:
    name, given = options.lr_scheduler_type, options.lr_scheduler_kwargs or {}
    kinds = _KEYS.get(name, {})
    for key, value in given.items():
        if key not in kinds:
            readers = [other for other, keys in _KEYS.items() if key in keys]
            remedy = f"Use --lr_scheduler_type {readers[0]}" if readers else f"It takes {', '.join(kinds) or 'none'}"
            yield f"--lr_scheduler_kwargs has the key {key!r}, which the {name} schedule does not read. {remedy}."
            continue
        try:
            number = _checked(kinds[key], value)
        except ValidationError as error:
            yield f"{key} in --lr_scheduler_kwargs cannot be {value!r}. {error.errors()[0]['msg']}."
            continue
        if key in ("min_lr", "lr_end") and number >= peak_rate:
            yield f"{key} in --lr_scheduler_kwargs is {number:g}. It must be below the learning rate, {peak_rate:g}."
    if "min_lr" in kinds and ("min_lr" in given) == ("min_lr_rate" in given):
        yield f'The {name} schedule needs either min_lr or min_lr_rate, as in --lr_scheduler_kwargs {{"min_lr": 1e-6}}.'
    if "num_decay_steps" in kinds and "num_decay_steps" not in given:
        yield (
            f"The {name} schedule needs the length of its decay phase, "
            'as in --lr_scheduler_kwargs {"num_decay_steps": 100}.'
        )


def _checked(kind: Any, value: Any) -> Any:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
