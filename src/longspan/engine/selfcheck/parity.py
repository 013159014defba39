"""Check an untested model family: a small copy must give the same results in tiles as with its stock code."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.batch.row import IGNORE
from longspan.engine import arguments
from longspan.engine.engine import Engine
from longspan.engine.generation.decoder import Decoder
from longspan.engine.hf.support import cannot, is_tested, language_class, stock_class
from longspan.engine.offload.copy_stream import Copier
from longspan.engine.selfcheck.grad_diff import TOLERANCE, Distance, LossAndGradients, distance
from longspan.engine.selfcheck.sizes import VOCABULARY
from longspan.engine.selfcheck.small_copy import NotSmall, identity, small_config, undisturbed
from longspan.engine.selfcheck.tiny_config import small_model
from longspan.engine.settings import CallPlan, EngineConfig
from longspan.utils.errors import first_line

_LENGTHS, _TILE = (23, 14), 10  # the second row begins inside a tile
_verdicts: dict[tuple[type, str], str | None] = {}


def check_exact(model: PreTrainedModel) -> None:
    """Refuse `model` if a small copy's gradients differ in tiles. The result is cached. `model` needs no weights."""
    if is_tested(model):
        return
    key = kind, _ = language_class(model), identity(model.config)
    if key not in _verdicts:
        try:
            _verdicts[key] = find_fault(kind, small_config(kind, model.config))
        except NotSmall as error:
            _verdicts[key] = f"it cannot be checked, as no small copy of it trains on text with stock code ({error})"
    if _verdicts[key]:
        raise cannot(f"this {model.config.model_type} model", _verdicts[key])


def check_generation(model: PreTrainedModel) -> None:
    """Refuse `model` if a small copy's logits differ when it generates in tiles.

    This covers a tiled prompt and single tokens after it, which may take other code paths than training.
    """
    if is_tested(model):
        return
    try:
        with undisturbed():
            kind, ids = stock_class(model), list(range(2, 2 + _LENGTHS[0]))
            small = small_model(kind, small_config(kind, model.config)).eval()
            wanted = small(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -3:].detach()
            decoder = Decoder(small, CallPlan(_TILE, False), Copier(small.device))
            with decoder.running():
                found = torch.stack([decoder.read(ids[:-2]), *map(decoder.step, ids[-2:])])
    except Exception as error:  # the engine's stand-ins can make the model's code raise any exception
        raise cannot(f"this {model.config.model_type} model's generation", first_line(error)) from error
    if not (found - wanted).norm() <= TOLERANCE * wanted.norm():
        raise cannot(f"this {model.config.model_type} model's generation", "a small copy's logits differ in tiles")


def find_fault(kind: type[PreTrainedModel], config: PreTrainedConfig) -> str | None:
    """Return the reason why the engine is not exact for the small `config`, or None if it is exact.

    A mismatch is retried once with other random weights. Rounding can route a token to a different expert by chance,
    whereas a real fault shows both times.
    """
    for seed in (0, 1):
        try:
            with undisturbed():
                found = _compare(kind, config, seed)
        except NotSmall:
            raise
        except Exception as error:  # the engine's stand-ins can make the model's code raise any exception
            return f"it does not run in tiles ({first_line(error)})"
        if found.is_rounding:
            return None
    return f"in tiles a small copy's gradients differ from its stock ones by {found.worst:.0e}, most in {found.where}"


def _compare(kind: type[PreTrainedModel], config: PreTrainedConfig, seed: int) -> Distance:
    """Compare two rows, packed and run in tiles, with the stock model's results on each row separately.

    If the model adds a load-balancing loss, only one row is used.
    """
    rows = torch.randint(2, VOCABULARY - 1, (1, sum(_LENGTHS)), generator=torch.Generator().manual_seed(seed))
    rows, balances = rows.split(_LENGTHS, 1), getattr(config.get_text_config(), "output_router_logits", False)
    rows = rows[:1] if balances else rows  # the load-balancing loss depends on all rows in a call
    try:
        model, total = small_model(kind, config, seed), 0.0
        for ids in rows:
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss * (ids.shape[1] - 1)
            (loss := loss / sum(x.shape[1] - 1 for x in rows)).backward()
            total += loss.item()
    except Exception as error:
        raise NotSmall(first_line(error)) from error
    wanted = LossAndGradients.take(total, model)
    ids, positions = torch.cat(rows, 1), torch.cat([torch.arange(x.shape[1]) for x in rows]).unsqueeze(0)
    engine = Engine(EngineConfig(_TILE, "none", keep_attention=True, stream_kv=False))
    given = {"input_ids": ids, "labels": ids.where(positions > 0, IGNORE), "position_ids": positions}
    loss = arguments.loss(engine, model, given | {"return_dict": True}).loss
    loss.backward()
    return distance(LossAndGradients.take(loss.item(), model), wanted)
