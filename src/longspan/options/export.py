"""The options that only `export` takes."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from longspan.options.common import TrainedOptions
from longspan.options.schema import option
from longspan.options.value_types import PathText, Text


class ExportOptions(TrainedOptions):
    """What `export` takes besides the options of `sft`."""

    merge_lora: bool = option(True, "Merge the adapter into the weights. false: push the adapter as it is.")
    push_to_hub: bool = option(False, "Upload the result, or an earlier export, to the Hugging Face hub.")
    hub_model_id: PathText | None = option(
        None, "The hub repository to push to, as USER/NAME or NAME. It is created if it does not exist."
    )
    hub_private_repo: bool | None = option(
        None,
        "Whether the hub repository is private. By default a new repository is private. true: also refuse to push to "
        "a public one. false: make a new repository public.",
    )
    # Any value is accepted here and checked later, because a validation error would print the token.
    hub_token: Annotated[str, BeforeValidator(str)] | None = Field(
        None,
        description="A hub token with write access. Default: $HF_TOKEN, or the token that `hf auth login` saved.",
        repr=False,
    )
    commit_message: Annotated[Text, Field(min_length=1)] = option(
        "update files", "The commit message for the upload to the hub."
    )
