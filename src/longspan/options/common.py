"""The options that several commands have in common, but that a training run does not take."""

from pydantic import Field

from longspan.options.group import Group, option
from longspan.options.tuning import TuningOptions
from longspan.options.value_types import Length, PathText


class ResultOptions(Group):
    json_file: PathText | None = Field(None, alias="json", description="Also write the result to this file, as JSON.")


class TrainedOptions(Group):
    adapters: PathText | None = option(None, str(TuningOptions.model_fields["adapters"].description))


class ReplyOptions(TrainedOptions):
    max_new_tokens: Length | None = option(
        None,
        "The most tokens in a reply. Default: 1024 in `infer`. In `eval`, twice the longest expected answer, or 32 "
        "for the needle task.",
    )
