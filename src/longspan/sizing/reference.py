"""The reference model of preference tuning: whether it can score the rows."""

from dataclasses import replace

import torch

from longspan.engine.planner.choose import Planner
from longspan.models.blueprint import Blueprint
from longspan.models.frozen import reference_blueprint
from longspan.sizing.estimate import Estimator
from longspan.utils.errors import Refused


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
