"""The options that say where the data is, and how it becomes rows of tokens."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PositiveInt,
)

from longspan.options.group import Group, option
from longspan.options.value_types import (
    Factor,
    Length,
    LossScale,
    PathText,
    Several,
    Share,
    Text,
    as_several,
    checked_encoding,
    from_json,
)


class DataOptions(Group):
    dataset: Several = option(
        [],
        "The training data: files, folders, patterns or hub ids, as NAME[:SUBSET][#N]. #N samples or repeats the rows "
        "to get N of them. Required.",
    )
    interleave_prob: Annotated[list[Factor], BeforeValidator(as_several)] = option(
        [], "One weight for each data set, which sets its share of the training rows. Default: use all rows of each."
    )
    stopping_strategy: Literal["first_exhausted", "all_exhausted"] = option(
        "first_exhausted",
        "With interleave_prob, whether an epoch ends when the first data set is used up, or when all are.",
    )
    join_files: bool = option(
        False, "Join the files of each folder or pattern into one document, with each file's path as a heading."
    )
    val_dataset: Several = option(
        [], "The validation data: files, folders, patterns or hub ids, written as for --dataset."
    )
    split_dataset_ratio: Share = option(
        0.0, "Share of the training rows to hold out for validation. Use either this or val_dataset."
    )
    split_by: Literal["document", "record", "group"] = option(
        "document",
        "Which rows split_dataset_ratio keeps together, so that they are all trained on or all held out: rows about "
        "one document, rows from one record, or a group of rows with a shared prefix.",
    )
    columns: Annotated[dict[Text, Text], BeforeValidator(from_json)] | None = option(
        None,
        'Map the data\'s columns to roles, such as {"body": "context", "notes": "_"}. Columns with the same role are '
        "joined, and the role _ drops a column.",
    )
    ignore_unused_text: bool = option(
        False, "Go on if a row holds text that would be neither in its prompt nor trained on. Default: refuse the row."
    )
    media_dir: PathText | None = option(
        None, "The folder that holds the files which rows name. Default: the data file's own folder."
    )
    system: Text | None = option(None, "System prompt for conversations that have none, or a .txt file that holds it.")
    chat_template: PathText | None = option(
        None, "A Jinja file to use in place of the model's chat template. plain: write the messages as plain text."
    )
    use_chat_template: bool = option(
        True, "Format conversations with the chat template. false: write them as plain text, as `pt` does."
    )
    enable_thinking: bool | None = option(
        None, "Switch reasoning on or off in the chat template. Default: the template's own setting."
    )
    split_turns: bool = option(
        False,
        "Make one row for each reply in a conversation, so that earlier replies are trained with their reasoning, "
        "which some chat templates remove.",
    )
    max_length: Length | None = option(
        None, "The most tokens that a row may have. Default: the model's context length."
    )
    truncation_strategy: Literal["error", "delete", "left", "right", "middle", "split"] = option(
        "error",
        "What to do with a row over max_length. error: refuse to run. delete: drop the row. left, right, middle: cut "
        "that part of its prompt. split: divide plain text into several rows.",
    )
    packing: bool = option(
        False, "Join rows into packs of up to max_length tokens. Rows in a pack do not attend to each other."
    )
    share_prefix: bool = option(
        True, "When rows in a step start with the same tokens, compute that prefix only once. Gradients stay exact."
    )
    group_by_prefix: Literal["auto"] | bool = option(
        "auto",
        "Put rows that share a long prefix into the same step. auto: only if that saves at least a third of the work.",
    )
    loss_scale: LossScale = option(
        "default",
        "Which tokens count in the loss. default: all replies. last_round: the last reply. all: all text. "
        "ignore_empty_think leaves out empty think blocks.",
    )
    dataset_shuffle: bool = option(True, "Shuffle the training rows in each epoch.")
    strict: bool = option(
        True, "Stop with an error at a broken row. false: skip such rows and report how many there were."
    )
    dataset_encoding: Annotated[str, AfterValidator(checked_encoding)] | None = option(
        None, "The encoding of files that are not Unicode, such as gb18030 or cp1252."
    )
    dataset_num_proc: PositiveInt | None = option(
        None, "Number of threads for tokenising. Default: one for each core, up to 8."
    )
    dataset_cache_dir: PathText | None = option(
        None,
        "The folder for the cache of tokenised data. Default: $LONGSPAN_CACHE, or longspan in $XDG_CACHE_HOME or "
        "~/.cache.",
    )

    @property
    def is_pretraining(self) -> bool:
        """Whether the rows are read as `pt` reads them."""
        return not self.use_chat_template and self.loss_scale == "all"
