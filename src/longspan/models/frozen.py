"""The frozen models beside the trained one: a reference, a teacher or a reward model."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from longspan.models.adapter_files import AdapterFiles
from longspan.models.blueprint import Blueprint, make_blueprint
from longspan.models.build import build_on_meta
from longspan.models.identity import check_base
from longspan.models.lora import check_plain_lora
from longspan.options.heads import TRAINS_REWARD_MODEL
from longspan.options.schema import WorkloadOptions
from longspan.runs.stored import adapter_folder, base_options, checkpoint_folder, is_on_a_hub
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped_item

# A reward model runs like the model that is trained, but has its own template, quantisation and RoPE scaling.
_INHERITED = {"use_hf", "trust_remote_code", "attn_impl", "tile_size", "offload", "offload_dir"}


@dataclass(frozen=True)
class Frozen:
    """Either a second model, or the trained model itself with its adapter's values from the start of the run."""

    model: nn.Module
    start: Mapping[str, nn.Parameter] = field(default_factory=dict)  # those values, by the parameters' names

    @classmethod
    def as_begun(cls, model: nn.Module, values: Mapping[str, Tensor]) -> "Frozen":
        # They count as trainable, so that --offload_weights leaves them on the device, like the adapter's own.
        return cls(
            model, {name: nn.Parameter(x.to(model.get_parameter(name), copy=True)) for name, x in values.items()}
        )

    @contextmanager
    def active(self, outer_only: bool = False) -> Iterator[nn.Module]:
        """Yield the model, without gradients. `outer_only` is quicker if only its head will run."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for name, parameter in (x for x in self.start.items() if not (outer_only and ".layers." in x[0])):
                owner, _, key = name.rpartition(".")
                stack.enter_context(swapped_item(self.model.get_submodule(owner)._parameters, key, parameter))
            yield self.model


def frozen_blueprint(policy: Blueprint, needs_weights: bool = True) -> Blueprint | None:
    """Return the blueprint of the second model that must stay loaded while replies are sampled, if the run needs one.

    On a GPU its layers wait in CPU memory.
    """
    options, has_teacher = policy.options, "teacher_model" in policy.options.objective.flags
    if not (options.objective.samples and (has_teacher or options.beta)):
        return None
    if has_teacher:
        policy = policy.with_options(ref_model=options.teacher_model, ref_adapters=None)
    if not (policy.options.ref_model or policy.options.ref_adapters or options.tuner_type == "full"):
        return None
    blueprint = reference_blueprint(policy, needs_weights, "--teacher_model" if has_teacher else "--ref_model")
    return blueprint.with_options(offload_weights=options.can_offload_weights)


def reference_blueprint(policy: Blueprint, needs_weights: bool = True, flag: str = "--ref_model") -> Blueprint:
    """Return the reference model's blueprint. It has the policy's quantisation and RoPE scaling, and is frozen."""
    options = policy.options
    adapter = options.ref_adapters and str(adapter_folder(options.ref_adapters, "--ref_adapters", options.use_hf))
    changes: dict[str, object] = {
        "adapters": adapter,
        "tuner_type": "lora",
        "lora_dropout": 0.0,
        "shard": "full" if options.shard == "full" else "none",
        "use_galore": False,
        "offload_optimizer": False,
        "offload_weights": options.offload_weights and options.tuner_type != "full",
    }
    if adapter:
        check_plain_lora(adapter, "--ref_adapters")
    if not options.ref_model:
        if policy.source.stored_vocabulary and not (adapter and _has_its_vocabulary(policy, adapter)):
            raise Refused(
                "--adapters resizes the vocabulary, so the reference model needs embeddings of that size. "
                "Leave out --ref_adapters, or give an adapter that has them."
            )
        return policy.with_options(**changes)
    changes |= {"model": options.ref_model, "model_revision": None}
    changes |= {} if options.rope_scaling else {"max_model_len": None}  # that limit came from the policy's config
    try:
        blueprint = make_blueprint(options.updated(**changes), policy.placement, False, needs_weights)
    except Refused as error:
        raise Refused(f"{flag} cannot be used. {error}") from error
    ours, theirs = policy.source, blueprint.source
    differs = ours.tokenizer and theirs.tokenizer and ours.tokenizer.get_vocab() != theirs.tokenizer.get_vocab()
    if differs or ours.text.vocab_size > theirs.text.vocab_size:
        raise Refused(
            f"{flag} {options.ref_model} has another vocabulary than the model being trained. "
            "Give a model with the same vocabulary."
        )
    if theirs.is_classifier:
        raise Refused(f"{flag} {options.ref_model} scores rows, and predicts no tokens. Give a language model.")
    return blueprint


def reward_blueprint(policy: Blueprint, needs_weights: bool = True) -> Blueprint | None:
    """Return the blueprint of `--reward_model`, if the run has one. On a GPU its layers wait in CPU memory."""
    options = policy.options
    if not ("reward_model" in options.objective.flags and (name := options.reward_model)):
        return None
    own, adapter = options.model_dump(include=_INHERITED) | {"model": name}, None
    if not is_on_a_hub(name):
        folder = checkpoint_folder(name, "--reward_model", options.use_hf)
        adapter = folder if (folder / "adapter_config.json").is_file() else None
        own |= base_options(adapter, {}) | {"adapters": str(adapter)} if adapter else {"model": str(folder)}
    try:
        blueprint = make_blueprint(WorkloadOptions.model_validate(own), policy.placement, False, needs_weights)
        if adapter:
            check_base(blueprint.source, adapter, is_named=False)
    except Refused as error:
        raise Refused(f"--reward_model cannot be used. {error}") from error
    if not blueprint.source.is_classifier or blueprint.options.num_labels != 1:
        raise Refused(f"{name} does not give one score for a row. Train a reward model with {TRAINS_REWARD_MODEL}.")
    return blueprint.with_options(offload_weights=options.can_offload_weights)


def _has_its_vocabulary(policy: Blueprint, adapter: str) -> bool:
    bare = build_on_meta(policy.source, policy.options, policy.placement, trains=False)
    return AdapterFiles(adapter, bare).vocabulary() == policy.source.text.vocab_size
