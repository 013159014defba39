"""The options of sampling, and of the objectives that train on sampled replies: GRPO and distillation."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from longspan.options.group import Group, option
from longspan.options.value_types import Length, PathText, Several, as_several


def _zero_if_tiny(temperature: float) -> float:
    """Treat a tiny temperature as 0. Both pick the likeliest token, but dividing by a tiny one overflows float32."""
    return temperature if temperature > 1e-15 else 0.0


class SamplingOptions(Group):
    temperature: Annotated[NonNegativeFloat, AfterValidator(_zero_if_tiny)] | None = option(
        None,
        "Sampling temperature. 0 always picks the likeliest token. Default: the model's setting, or 0.9 in `rlhf`.",
    )
    top_p: Annotated[float, Field(gt=0, le=1)] | None = option(
        None, "Sample only from the likeliest tokens whose probabilities add up to this value."
    )
    top_k: PositiveInt | None = option(None, "Sample only from this many of the likeliest tokens.")


class OnlineOptions(SamplingOptions):
    max_completion_length: Annotated[Length, Field(le=2**20)] = option(
        512, "The most tokens in a reply that is sampled in training."
    )
    log_completions: bool = option(False, "Write every sampled reply to completions.jsonl in the run's folder.")
    num_generations: Annotated[int, Field(gt=1, le=2**16)] = option(
        8, "For grpo: how many replies to each prompt are sampled and compared."
    )
    reward_funcs: Several = option(
        [],
        "For grpo: the rewards. Each is a score of `eval` such as f1, or format, or your own FILE.py:function, or a "
        "name from --external_plugins. Default: the score that fits each row's answer.",
    )
    reward_model: PathText | None = option(
        None,
        "For grpo: a reward model's run, folder or hub id. Its reward comes after those of --reward_funcs.",
    )
    reward_weights: Annotated[list[float], BeforeValidator(as_several)] = option(
        [], "For grpo: the weight of each reward in their sum. Default: 1 for each."
    )
    external_plugins: Several = option([], "For grpo: Python files that add reward classes to ms-swift's `orms`.")
    epsilon: PositiveFloat = option(
        0.2, "For grpo: how far a token's probability may fall, as a share, before its gradient is clipped."
    )
    epsilon_high: PositiveFloat | None = option(
        None,
        "For grpo: the same for a rise. Default: --epsilon. With --loss_type cispo it is the largest probability "
        "ratio, and its default is 5.",
    )
    num_iterations: PositiveInt = option(1, "For grpo: how many updates a step makes on its sampled replies.")
    scale_rewards: Literal["group", "batch", "none"] | None = option(
        None,
        "For grpo: divide the advantages by the standard deviation of the prompt's rewards, of the step's, or by "
        "nothing. Default: group, or none for rloo.",
    )
    advantage_estimator: Literal["grpo", "rloo"] = option(
        "grpo", "For grpo: compare a reward with the mean of all replies to its prompt, or (rloo) of the other replies."
    )
    importance_sampling_level: Literal["token", "sequence"] = option(
        "token", "For grpo: clip the probability ratio of each token, or of the whole reply (GSPO)."
    )
    overlong_filter: bool = option(False, "For grpo: do not train on replies that --max_completion_length cut off.")
    teacher_model: PathText | None = option(
        None,
        "For gkd: the teacher. Default: the model as it is when the run starts, which needs a teacher_prompt column.",
    )
    lmbda: Annotated[float, Field(ge=0, le=1)] = option(
        0.5, "For gkd: the share of steps that train on the student's own replies, and not on those in the data."
    )
    sft_alpha: NonNegativeFloat = option(0.0, "For gkd: weight of an added cross-entropy loss on the data's replies.")
