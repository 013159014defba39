"""What becomes of the `swift sft` flags that are not options here."""

from typing import Any

from longspan.errors import Refused
from longspan.options.deepspeed import from_deepspeed

ALIASES = {
    "train_type": "tuner_type",
    "ulysses_world_size": "sequence_parallel_size",
    "tensor_model_parallel_size": "tp_size",
}

# Accepted with a notice: they change neither what is trained nor the result.
IGNORED = {
    "gradient_checkpointing": "the engine decides what to recompute",
    "gradient_checkpointing_kwargs": "the engine decides what to recompute",
    "padding_free": "the tiled engine never computes padding",
    "use_logits_to_keep": "the tiled engine computes logits for labelled tokens only",
    "dataloader_num_workers": "rows are tokenised before training",
    "dataloader_pin_memory": "rows are tokenised before training",
    "dataloader_persistent_workers": "rows are tokenised before training",
    "lazy_tokenize": "rows are tokenised before training",
    "load_from_cache_file": "the token cache goes by content, so it is always used",
    "model_type": "it is read from the model's config.json",
    "model_author": "it is for ms-swift's self-cognition data set",
    "model_name": "it is for ms-swift's self-cognition data set",
    "check_model": "a model folder is used as it is",
    "ddp_find_unused_parameters": "unused parameters are always allowed",
    "bnb_4bit_compute_dtype": "it is --torch_dtype",
    "ddp_backend": "it is NCCL on GPUs and gloo on CPUs",
    "stream": "a reply is always shown as it is written",
}

# Accepted only with the values that say what happens here anyway. Any other is refused, with the remedy.
FIXED: dict[str, tuple[tuple[str, ...], str]] = {
    "save_strategy": (("steps",), "Use --save_steps"),
    "eval_strategy": (("steps",), "Use --eval_steps"),
    "infer_backend": (("pt", "transformers"), "To serve a model with another engine, export it"),
    "template": ((), "The model's own chat template is used. For another, give --chat_template FILE"),
    "warmup_steps": ((), "Use --warmup_ratio"),
    "bf16": ((), "Use --torch_dtype"),
    "fp16": ((), "Use --torch_dtype"),
}


def translate(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """`given` under this project's names, and a notice for each flag that was ignored."""
    values: dict[str, Any] = {}
    stage, notices = from_deepspeed(given["deepspeed"]) if given.get("deepspeed") is not None else ({}, [])
    for name, value in [*(item for item in given.items() if item[0] != "deepspeed"), *stage.items()]:
        word = str(value).lower()
        if name in IGNORED:
            notices.append(f"--{name} has no effect here: {IGNORED[name]}.")
            continue
        if name in FIXED:
            accepted, remedy = FIXED[name]
            if word not in accepted:
                raise Refused(f"--{name} {value} is not available here. {remedy}.")
            continue
        if name == "ulysses_seq_parallel":
            if word not in ("true", "false"):
                raise Refused(f"--{name} cannot be {value!r}. It takes true or false.")
            target, value = "engine", "tiled" if word == "true" else "stock"
        else:
            target = ALIASES.get(name, name)
        if (name, word) == ("max_steps", "-1"):  # transformers' way to leave it unset
            value = None
        if str(values.setdefault(target, value)).lower() != str(value).lower():
            raise Refused(f"--{target} is set to both {values[target]} and {value}, under two names. Keep one.")
    return values, notices
