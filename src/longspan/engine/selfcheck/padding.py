"""What an untested family makes of hidden tokens that come before real ones, which the engine drops.

Most count them as positions, some count only real tokens, and some let them into a state. A small copy tells which.
"""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longspan.engine.hf.support import is_tested, stock_class
from longspan.engine.selfcheck.grad_diff import TOLERANCE
from longspan.engine.selfcheck.small_copy import identity, small_config, undisturbed
from longspan.engine.selfcheck.tiny_config import small_model
from longspan.engine.tiled.stream import holed_length
from longspan.utils.errors import Refused

# Masks of one row, no longer than a small copy's window.
_LEFT, _HOLED = (0, 0, 1, 1, 1), (1, 1, 0, 1, 1)
_GIVEN, _ALL, _REAL = "the positions that are given", "all tokens count", "real tokens count"
_findings: dict[tuple[type, str, tuple[int, ...]], set[str]] = {}


def stock_positions(model: PreTrainedModel, attention_mask: object, position_ids: Tensor | None) -> Tensor | None:
    """`position_ids`, or else those that the stock model would take from this mask. None stands for 0, 1, 2…"""
    if is_tested(model) or not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        return position_ids
    real = attention_mask.cpu().bool()
    if not real.any():
        return position_ids
    rules = {_ALL, _REAL} if position_ids is None else {_GIVEN}
    if (real.any(1) & ~real[:, 0]).any():
        rules &= _exact_rules(model, _LEFT)
    if holed_length(real):
        rules &= _exact_rules(model, _HOLED)
    if not rules:
        raise Refused(
            f"attention_mask hides tokens before real ones. They would change this {model.config.model_type} model's "
            "result, and the tiled engine drops them. Move each row's padding to its end."
        )
    return _counting(real) if rules == {_REAL} else position_ids


def _exact_rules(model: PreTrainedModel, pattern: tuple[int, ...]) -> set[str]:
    """The rules for positions under which the real tokens alone get the logits that they get under that mask."""
    key = kind, _, _ = stock_class(model), identity(model.config), pattern
    if key not in _findings:
        with undisturbed(), torch.no_grad():
            small = small_model(kind, small_config(kind, model.config)).eval()
            real = torch.tensor([pattern]).bool()
            counted = torch.arange(len(pattern)).unsqueeze(0)
            ids = counted + 2

            def is_exact(given: Tensor | None, positions: Tensor) -> bool:
                wanted = small(input_ids=ids, attention_mask=real.long(), position_ids=given, use_cache=False).logits
                alone = {"input_ids": ids, "attention_mask": real.long(), "position_ids": positions}
                found = small(**{name: x[real].unsqueeze(0) for name, x in alone.items()}, use_cache=False).logits
                return bool((found[0] - wanted[real]).norm() <= TOLERANCE * wanted[real].norm())

            trials = {_GIVEN: (counted, counted), _ALL: (None, counted), _REAL: (None, _counting(real))}
            _findings[key] = {rule for rule, trial in trials.items() if is_exact(*trial)}
    return _findings[key]


def _counting(real: Tensor) -> Tensor:
    return (real.cumsum(1) - 1).clamp(min=0)
