"""Find out how an untested model family treats padding that comes before real tokens. The engine drops such padding.

Most families count padding in the positions of later tokens, and some count only real tokens. Some let padding change a
recurrent state, so that dropping it is not exact. Running a small copy of the model shows which applies.
"""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longspan.engine.hf.support import is_tested, language_class
from longspan.engine.selfcheck.grad_diff import TOLERANCE
from longspan.engine.selfcheck.small_copy import identity, small_config, undisturbed
from longspan.engine.selfcheck.tiny_config import small_model
from longspan.engine.tiled.stream import holed_length
from longspan.utils.errors import Refused

# Test masks, with padding on the left and in the middle. Neither is longer than a small copy's sliding window.
_LEFT, _HOLED = (0, 0, 1, 1, 1), (1, 1, 0, 1, 1)
_GIVEN, _ALL, _REAL = "the positions that are given", "all tokens count", "real tokens count"
_findings: dict[tuple[type, str, tuple[int, ...]], set[str]] = {}


def stock_positions(model: PreTrainedModel, attention_mask: object, position_ids: Tensor | None) -> Tensor | None:
    """Return `position_ids` if given, or else the positions that the stock model would use with this mask.

    None stands for 0, 1, 2… Raise `Refused` if dropping the padding would change the model's result.
    """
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
            "attention_mask hides tokens before real ones. The tiled engine drops hidden tokens, which would change "
            f"this {model.config.model_type} model's result. Move each row's padding to its end."
        )
    return _counting(real) if rules == {_REAL} else position_ids


def _exact_rules(model: PreTrainedModel, pattern: tuple[int, ...]) -> set[str]:
    """Return the ways of numbering positions under which dropping the padding in `pattern` changes no logits."""
    key = kind, _, _ = language_class(model), identity(model.config), pattern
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
