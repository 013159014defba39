"""Check an untested family with images or videos: a small copy must give the stock gradients and logits in tiles."""

from collections.abc import Callable
from functools import partial

import torch
from transformers import PreTrainedModel

from longspan.batch.row import IGNORE
from longspan.batch.visual import Kind
from longspan.engine import arguments
from longspan.engine.engine import Engine
from longspan.engine.generation.decoder import Decoder
from longspan.engine.hf.support import cannot, is_tested_with, language_class
from longspan.engine.hf.vision import PIXELS, argument_names, has_tower, placeholder_id
from longspan.engine.offload.copy_stream import Copier
from longspan.engine.selfcheck.grad_diff import TOLERANCE, LossAndGradients, distance
from longspan.engine.selfcheck.small_copy import NotSmall, identity, undisturbed
from longspan.engine.selfcheck.small_tower import Picture, SmallTower, small_tower
from longspan.engine.settings import CallPlan, EngineConfig
from longspan.engine.vision.inputs import take_visuals
from longspan.utils.errors import Refused, first_line

_ROW = 3, Picture(4, 3, 2), 2, Picture(2, 4, 3), 7
_verdicts: dict[tuple[type, str, Kind, bool], str | None] = {}


def check_visuals(model: PreTrainedModel, kind: Kind = "image", generates: bool = False) -> None:
    """Refuse `model` unless it trains, or `generates`, exactly with this kind of visual. It needs no weights."""
    family = model.config.model_type
    if PIXELS[kind] not in argument_names(model) or placeholder_id(model.config, kind) is None or not has_tower(model):
        raise Refused(
            f"This {family} model ({type(model).__name__}) takes no {kind}s in the usual way, as `{PIXELS[kind]}` and "
            "placeholder tokens. Use a model that does, such as Qwen3-VL."
        )
    if is_tested_with(model, kind) or "_is_being_checked" in vars(model):
        return
    key = model_class, *_ = language_class(model), identity(model.config), kind, generates
    if key not in _verdicts:
        try:
            with undisturbed():
                small = small_tower(model_class, model.config, kind)
                _verdicts[key] = _find_fault(small, _compare_logits if generates else _compare_gradients)
        except NotSmall as error:
            _verdicts[key] = f"it cannot be checked, as no small copy of it reads random {kind}s ({error})"
    if _verdicts[key]:
        raise cannot(f"this {family} model with {kind}s", _verdicts[key])


def _find_fault(
    small: SmallTower, compare: Callable[[PreTrainedModel, dict[str, torch.Tensor]], str | None]
) -> str | None:
    """As for text, a mismatch is retried once, since rounding can route a token to another expert."""
    for seed in (0, 1):
        try:
            model = small.model(seed)
            model._is_being_checked = True
            if not (fault := compare(model, small.row(model, _ROW, seed))):
                break
        except Exception as error:  # the engine's stand-ins can make the model's code raise any exception
            return f"it does not run in tiles ({first_line(error)})"
    return fault


def _compare_gradients(model: PreTrainedModel, row: dict[str, torch.Tensor]) -> str | None:
    ids = row["input_ids"]
    engine = Engine(EngineConfig(_tile_size(ids), "none", keep_attention=True, stream_kv=False))
    given = row | {"labels": ids.where(ids != ids.mode().values, IGNORE), "use_cache": False, "return_dict": True}
    results = []
    for run in (partial(arguments.loss, engine, model), lambda named: model(**named)):
        (loss := run(dict(given)).loss).backward()
        results.append(LossAndGradients.take(loss.item(), model))
    if (found := distance(*results)).is_rounding:
        return None
    return f"in tiles a small copy's gradients differ from its stock ones by {found.worst:.0e}, most in {found.where}"


def _compare_logits(model: PreTrainedModel, row: dict[str, torch.Tensor]) -> str | None:
    ids, wanted = row["input_ids"][0].tolist(), model.eval()(**row, use_cache=False).logits[0, -3:].detach()
    visuals = take_visuals(model, row["input_ids"], dict(row))
    decoder = Decoder(model, CallPlan(_tile_size(row["input_ids"]), False), Copier(model.device))
    with decoder.running():
        found = torch.stack([decoder.read(ids[:-2], visuals=visuals), *map(decoder.step, ids[-2:])])
    return None if (found - wanted).norm() <= TOLERANCE * wanted.norm() else "a small copy's logits differ in tiles"


def _tile_size(ids: torch.Tensor) -> int:
    return ids.shape[1] // 4 + 1  # so that a tile ends inside each image
