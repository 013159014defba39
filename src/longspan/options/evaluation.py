"""The options that only `eval` takes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from longspan.options.common import ReplyOptions, ResultOptions
from longspan.options.group import option
from longspan.options.value_types import Lengths, PathText, as_several


def _or_function(value: Any, as_text: ValidatorFunctionWrapHandler) -> Any:
    return value if callable(value) else as_text(value)


class EvalOptions(ReplyOptions, ResultOptions):
    """What `eval` takes besides the options of `sft`."""

    tasks: Annotated[list[Literal["loss", "answers", "needle"]], BeforeValidator(as_several)] = option(
        [],
        "What to measure. Default: loss with a data set or the run's held-out rows, and otherwise needle. --compare, "
        "--metrics and --judge_model add answers.",
    )
    metrics: Annotated[list[Annotated[PathText, WrapValidator(_or_function)]], BeforeValidator(as_several)] = option(
        [],
        "Scores of the replies, besides those that fit the rows: answer_match, contains, exact_match, f1, rouge_l, "
        "choice, tool_calls, tool_names, judge, or your own FILE.py:function. The first becomes the main score.",
    )
    judge_model: PathText | None = option(
        None, "A model or checkpoint that grades each reply against the expected answer. It runs on this machine."
    )
    needle_lengths: Lengths = option(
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
