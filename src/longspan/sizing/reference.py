"""The reference model of preference tuning: how it is loaded, and whether it can score the rows."""

from dataclasses import replace

import torch

from longspan.engine.planner.choose import Planner
from longspan.models.adapter_files import AdapterFiles
from longspan.models.blueprint import Blueprint, make_blueprint
from longspan.models.build import build_on_meta
from longspan.models.lora import check_plain_lora
from longspan.runs.stored import adapter_folder
from longspan.sizing.estimate import Estimator
from longspan.utils.errors import Refused


def reference_blueprint(policy: Blueprint, needs_weights: bool = True) -> Blueprint:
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
        raise Refused(f"--ref_model cannot be used. {error}") from error
    ours, theirs = policy.source, blueprint.source
    differs = ours.tokenizer and theirs.tokenizer and ours.tokenizer.get_vocab() != theirs.tokenizer.get_vocab()
    if differs or ours.text.vocab_size > theirs.text.vocab_size:
        raise Refused(
            f"--ref_model {options.ref_model} has another vocabulary than the model being trained. "
            "Give a reference model with the same vocabulary."
        )
    return blueprint


def _has_its_vocabulary(policy: Blueprint, adapter: str) -> bool:
    bare = build_on_meta(policy.source, policy.options, policy.placement, trains=False)
    return AdapterFiles(adapter, bare).vocabulary() == policy.source.text.vocab_size


def reference_estimator(policy: Estimator, reference: Blueprint) -> Estimator:
    """Return an estimator for the reference model.

    Without --ref_model the reference has the policy's weights and needs no more memory, so the policy's estimator
    serves.
    """
    return replace(policy, blueprint=reference, planner=Planner()) if policy.blueprint.options.ref_model else policy


def check_reference(policy: Estimator, longest: int, tokens: int, needs_weights: bool = True) -> None:
    """Refuse a --ref_model that cannot take rows of `longest` tokens, or has no room for batches of `tokens` tokens."""
    options = policy.blueprint.options
    reference = reference_blueprint(policy.blueprint, needs_weights) if options.objective.needs_reference else None
    if not (reference and options.ref_model):
        return
    estimator, limit = reference_estimator(policy, reference), reference.options.max_model_len
    with torch.no_grad():
        if (estimate := estimator.at(tokens, exact=False)).shortage:
            raise Refused(f"--ref_model needs {estimator.describe_shortage(estimate)}. Give a smaller reference model.")
    if limit and longest > limit:
        unscaled = ", or add --rope_scaling none" if getattr(reference.source.text, "rope_parameters", None) else ""
        raise Refused(
            f"The longest row has {longest} tokens, and --ref_model is made for {limit}. "
            f"Set --max_length {limit}, or give another reference model{unscaled}."
        )
