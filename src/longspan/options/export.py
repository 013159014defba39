"""The options that only `export` takes."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from longspan.options.common import TrainedOptions
from longspan.options.schema import option
from longspan.options.value_types import PathText, Text

# llama.cpp's types, without those that need an importance matrix.
GgufType = Literal[
    "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0",
    "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
]  # fmt: skip


class ExportOptions(TrainedOptions):
    """What `export` takes besides the options of `sft`."""

    merge_lora: bool = option(True, "Merge the adapter into the weights. false: push the adapter as it is.")
    to_ollama: bool = option(
        False, "Also write a Modelfile for Ollama, with the chat template, the stop tokens and the context length."
    )
    to_gguf: Annotated[GgufType, BeforeValidator(lambda kind: str(kind).lower())] | None = option(
        None, "Also write a GGUF file of this type for llama.cpp and Ollama, such as q8_0 or q4_k_m. Needs llama.cpp."
    )
    llama_cpp_dir: PathText | None = option(
        None, "A clone of llama.cpp, for --to_gguf. Default: its converter and quantiser are looked for on the PATH."
    )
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
