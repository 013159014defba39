"""Runs a trained classifier or reward model without gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from longspan.batch.row import Row
from longspan.dataset.sharing.calls import Call, SharingRules, plan_calls
from longspan.dataset.sharing.saving import shares
from longspan.engine.hf.embed_and_head import rope_class
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.models.blueprint import Blueprint, make_blueprint
from longspan.models.build import load_model
from longspan.models.identity import check_base
from longspan.models.placement import Placement
from longspan.objectives.classification import scored_row
from longspan.options.schema import WorkloadOptions
from longspan.runs.stored import base_options, checkpoint_folder, is_on_a_hub
from longspan.utils.errors import Failed, Refused

# A reward model runs like the model that is trained, but has its own quantisation and RoPE scaling.
_INHERITED = {
    "use_hf",
    "trust_remote_code",
    "engine",
    "attn_impl",
    "tile_size",
    "offload",
    "offload_dir",
    "share_prefix",
}


@dataclass(frozen=True)
class FrozenHead:
    model: nn.Module
    blueprint: Blueprint  # its `source` has the tokenizer, and its `options.max_length` the longest row that it takes
    fits: Callable[[int, int], bool] = lambda *_: True  # see `SharingRules`

    @torch.no_grad()
    def logits(self, rows: Sequence[Row], report: Callable[[int], None] = lambda _: None) -> Tensor:
        """Return the logits of each sequence in `rows`, as [sequences, outputs] on the CPU.

        A prefix that sequences share is computed once. `report` gets the number of tokens that each call has covered.
        """
        blueprint, documents = self.blueprint, [document for row in rows for document in row.documents()]
        rules = SharingRules(self.fits, partial(rope_class, blueprint.source.text))
        (calls,) = plan_calls(documents, 1, 1, rules if shares(blueprint.options) else None)
        found: dict[int, Tensor] = {}
        for call in [*calls, *(Call([row], len(row)) for row in documents if not row.trained)]:
            logits = blueprint.runner.classify(self.model, call.rows, call.batches).cpu()
            if not logits.isfinite().all():
                raise Failed("The model's scores are not finite. Avoid float16, or use an earlier checkpoint.")
            found.update(zip(map(id, call.rows), logits, strict=True))
            report(call.tokens)
        return torch.stack([found[id(row)] for row in documents])


def load_reward_model(
    name: str, options: WorkloadOptions, placement: Placement, parallelism: Parallelism | None = None
) -> "RewardModel":
    """Load a reward model, frozen. `name` is a run's folder, a checkpoint, an export or a model's id on a hub.

    `options` are those of the run that uses it. With `parallelism`, its ranks score each row together, and must all
    pass the same rows.
    """
    own, adapter = options.model_dump(include=_INHERITED) | {"model": name}, None
    if not is_on_a_hub(name):
        folder = checkpoint_folder(name, "--reward_model", options.use_hf)
        adapter = folder if (folder / "adapter_config.json").is_file() else None
        own |= base_options(adapter, {}) | {"adapters": str(adapter)} if adapter else {"model": str(folder)}
    try:
        blueprint = make_blueprint(WorkloadOptions.model_validate(own), placement, trains=False)
        if adapter:
            check_base(blueprint.source, adapter, is_named=False)
    except Refused as error:
        raise Refused(f"--reward_model cannot be used. {error}") from error
    if not blueprint.source.is_classifier or blueprint.options.num_labels != 1:
        raise Refused(f"{name} does not give one score for a row. Train a reward model with `rlhf --rlhf_type rm`.")
    model, _ = load_model(
        blueprint.source, blueprint.options, placement, quiet=True, parallelism=parallelism, trains=False
    )
    return RewardModel(model, blueprint)


class RewardModel(FrozenHead):
    def score(self, rows: Sequence[Sequence[int]]) -> list[float]:
        """Return a reward for each row: a whole conversation in the reward model's own template and tokens."""
        limit, vocabulary = self.blueprint.options.max_length, self.blueprint.source.text.vocab_size
        for ids in rows:
            if not len(ids) or not 0 <= min(ids) <= max(ids) < vocabulary:
                raise Refused("A row to score is empty, or is not in the reward model's tokens. Use its own tokenizer.")
            if limit and len(ids) > limit:
                raise Refused(
                    f"A row to score has {len(ids):,} tokens, and the reward model takes {limit:,}. "
                    "Lower --max_length, or train the reward model with --rope_scaling yarn."
                )
        return self.logits(list(map(scored_row, rows)))[:, 0].tolist() if rows else []
