"""Find the smallest version of a model's config that the stock code can run, trying the smallest first."""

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

_ALL_LAYERS = 2e7  # a small copy with at most this many parameters keeps all its layers
_found: dict[tuple[type, str], PreTrainedConfig] = {}


class NotSmall(Exception):
    """No small copy of the model could be built and trained with its stock code."""


def small_config(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedConfig:
    """Return the smallest version of `config` that runs, or raise `NotSmall`. The result is cached.

    Every candidate has a small vocabulary, few experts, and small windows, sparse-attention budgets and thresholds.
    """
    key = kind, identity(config)
    if key in _found:
        return _found[key]
    reasons = []
    with undisturbed():
        for shrink in _shrinks(kind, config):
            try:
                _found[key] = _tried(kind, shrunk(config, shrink))
                return _found[key]
            except TypeError as error:  # an input or a value is missing, so other sizes would not help
                raise NotSmall(first_line(error)) from error
            except Exception as error:  # a model can reject small sizes with any exception
                reasons.append(first_line(error.__cause__ or error))
    raise NotSmall(max(reasons, key=reasons.count))


def identity(config: PreTrainedConfig) -> str:
    return repr({name: value for name, value in config.to_dict().items() if name not in ("dtype", "_name_or_path")})


def _shrinks(kind: type[PreTrainedModel], config: PreTrainedConfig) -> Iterator[Shrink]:
    """Yield the ways to shrink `config`, from the smallest result to one that keeps every width."""
    yield Shrink()
    yield Shrink(head_widths=False)
    yield Shrink(heads=False)
    yield Shrink(heads=False, head_widths=False)
    try:
        kept = _names_of_widths(weightless(kind, config))
    except Exception:  # even the original config does not build; the earlier attempts have recorded why
        return
    yield Shrink(kept=kept)
    yield Shrink(heads=False, head_widths=False, kept=kept)


def _names_of_widths(model: PreTrainedModel) -> set[str]:
    """Return the names of the capped config values that determine a weight's shape, found by doubling each in turn.

    A threshold, such as a window's length, shapes no weight. So it is not returned, and is still lowered.
    """
    model = _shallow(model)
    shapes, values, names = [x.shape for x in model.parameters()], text_config(model).to_dict(), set()
    for name in capped_names(values):
        if "expert" in name and "size" not in name:
            continue
        changed = copy.deepcopy(model.config)
        with suppress(Exception):  # if the model does not build with this value doubled, skip it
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
    """Isolate a check from its caller: run on the CPU, with gradients on and autocast off.

    Warnings are silenced, and the caller's random state is left unchanged.
    """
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
