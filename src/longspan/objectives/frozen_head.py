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
from longspan.models.blueprint import Blueprint
from longspan.utils.errors import Failed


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
