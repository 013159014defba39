"""The options that are read from an adapter's files when training starts from it (--adapters)."""

from collections.abc import Iterable
from typing import Any, TypeVar

from longspan.options.schema import WorkloadOptions
from longspan.runs.stored import adapter_folder, base_options, checkpoint_folder, read_checkpoint_json
from longspan.utils.errors import Refused

Workload = TypeVar("Workload", bound=WorkloadOptions)

# For each of our options, its key in PEFT's adapter_config.json.
_OWN = {"lora_rank": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora", "use_dora": "use_dora"}
_LISTS = ("target_modules", "target_parameters", "modules_to_save")


def with_chosen_adapters(options: Workload, names: Iterable[str]) -> Workload:
    """In the options called `names`, replace a run's folder or a hub id by the path of one checkpoint.

    A resumed run then loads the same checkpoint, even if the other run has saved more since.
    """
    for name in names:
        if given := getattr(options, name):
            options = options.updated(**{name: str(checkpoint_folder(given, f"--{name}", options.use_hf))})
    return options


def adapter_options(options: WorkloadOptions, is_resumed: bool) -> dict[str, Any]:
    """Return the options that --adapters implies: its LoRA settings, and how its base model was loaded.

    A flag that contradicts the adapter, such as a different --lora_rank, is refused.
    """
    if not options.adapters:
        return {}
    if options.tuner_type == "full":
        raise Refused(
            "--tuner_type full cannot start from an adapter. "
            "Merge the adapter with `longspan export`, and give the result as --model."
        )
    folder = adapter_folder(options.adapters, "--adapters", options.use_hf)
    config = read_checkpoint_json(folder / "adapter_config.json")
    found = {name: config[key] for name, key in _OWN.items() if config.get(key) is not None}
    for name in _LISTS:
        found[name] = [config[name]] if isinstance(config.get(name), str) else sorted(config.get(name) or ())
    for name in found.keys() & options.model_fields_set:
        asked, own = getattr(options, name), found.pop(name)
        if name in _LISTS and (is_resumed or asked == ["all-linear"]):
            continue  # PEFT may save a list in another form than it was given
        if (sorted(asked) if name in _LISTS else asked) != own:
            raise Refused(f"--{name} is {asked}, and the adapter in {folder} has {own}. Leave out --{name}.")
    if "lora_dropout" not in options.model_fields_set:
        found["lora_dropout"] = config.get("lora_dropout") or 0.0
    return base_options(folder, options.given) | found | {"adapters": str(folder)}
