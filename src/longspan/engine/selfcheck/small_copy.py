"""The smallest relative of a user's configuration that the stock code runs. Where one does not, it is shrunk less."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.engine.hf.recurrence import without_gpu_packages
from longspan.engine.hf.structure import text_config
from longspan.engine.selfcheck.depth import shallower
from longspan.engine.selfcheck.sizes import Shrink, capped_names
from longspan.engine.selfcheck.tiny_config import shrunk, small_model, text_size, weightless
from longspan.utils.errors import Refused, first_line

_ALL_LAYERS = 2e7  # a copy with up to so many parameters keeps every layer
_found: dict[tuple[type, str], PreTrainedConfig] = {}


class NotSmall(Exception):
    """No small copy can be built that the stock code trains."""


def small_config(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedConfig:
    """Vocabulary, experts, windows, budgets and thresholds are small in every one that is tried. It is remembered."""
    key = kind, identity(config)
    if key in _found:
        return _found[key]
    reasons = []
    with undisturbed():
        for shrink in _shrinks(kind, config):
            try:
                _found[key] = _tried(kind, shrunk(config, shrink))
                return _found[key]
            except TypeError as error:  # no size causes one: an input or a value is missing
                raise NotSmall(first_line(error)) from error
            except Exception as error:  # a model can refuse its small sizes in any way
                reasons.append(first_line(error.__cause__ or error))
    raise NotSmall(max(reasons, key=reasons.count))


def identity(config: PreTrainedConfig) -> str:
    return repr({name: value for name, value in config.to_dict().items() if name not in ("dtype", "_name_or_path")})


def _shrinks(kind: type[PreTrainedModel], config: PreTrainedConfig) -> Iterator[Shrink]:
    """From the smallest to one that keeps every width."""
    yield Shrink()
    yield Shrink(head_widths=False)
    yield Shrink(heads=False)
    yield Shrink(heads=False, head_widths=False)
    try:
        kept = _names_of_widths(weightless(kind, config))
    except Exception:  # the configuration does not build as it is, for a reason that has been found above
        return
    yield Shrink(kept=kept)
    yield Shrink(heads=False, head_widths=False, kept=kept)


def _names_of_widths(model: PreTrainedModel) -> set[str]:
    """Of the capped numbers, those that shape a weight. A threshold shapes none, so it is still lowered."""
    model = _shallow(model)
    shapes, values, names = [x.shape for x in model.parameters()], text_config(model).to_dict(), set()
    for name in capped_names(values):
        if "expert" in name and "size" not in name:
            continue
        changed = copy.deepcopy(model.config)
        with suppress(Exception):  # a number that cannot change alone is not known to be a width
            setattr(changed.get_text_config(decoder=True), name, 2 * values[name])
            if [x.shape for x in weightless(type(model), changed).parameters()] != shapes:
                names.add(name)
    return names


def _shallow(model: PreTrainedModel) -> PreTrainedModel:
    try:
        return shallower(model)
    except Refused:  # it has no list of layers
        return model


def _tried(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedConfig:
    model = weightless(kind, config)
    if text_size(model) > _ALL_LAYERS:
        config = _shallow(model).config
    ids = torch.arange(2, 25).unsqueeze(0)
    with torch.no_grad():
        if not small_model(kind, config)(input_ids=ids, use_cache=False).logits.isfinite().all():
            raise ValueError("its logits are not finite")
    return config


@contextmanager
def undisturbed() -> Iterator[None]:
    """By the caller's modes, and without a word or a draw from the caller's generator."""
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with (
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng([]),
            without_gpu_packages(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.disable(silenced)
