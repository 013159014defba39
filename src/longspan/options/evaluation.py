"""The options that only `eval` takes."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from longspan.options.common import ReplyOptions, ResultOptions
from longspan.options.schema import option
from longspan.options.value_types import PathText, as_several


class EvalOptions(ReplyOptions, ResultOptions):
    """What `eval` takes besides the options of `sft`."""

    tasks: Annotated[list[Literal["loss", "answers", "needle"]], BeforeValidator(as_several)] = option(
        [], "What to measure. Default: loss with a data set or the run's held-out rows, and otherwise needle."
    )
    needle_lengths: Annotated[list[PositiveInt], BeforeValidator(as_several)] = option(
        [],
        "Prompt lengths in tokens for the needle task, which hides a fact in a long text. Default: four lengths up to "
        "8192, or up to the model's limit.",
    )
    needle_depths: Annotated[
        list[Annotated[float, Field(ge=0, le=1)]], BeforeValidator(as_several), Field(min_length=1)
    ] = option(
        [0, 0.25, 0.5, 0.75, 1], "Where in the text the needle task hides its fact, from 0 (the start) to 1 (the end)."
    )
    needle_trials: Annotated[int, Field(gt=0, le=10**6)] = option(
        1, "How many times the needle task is run for each length and depth."
    )
    haystack: PathText | None = option(
        None, "A text file in which the needle task hides its facts. Default: generated sentences."
    )
    compare: PathText | None = option(
        None,
        "A second model to measure for comparison: a model, a checkpoint, base (this model without its adapter), or "
        "stock (this model on the stock engine).",
    )
