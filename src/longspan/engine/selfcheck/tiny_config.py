"""Build a small config with the same layers and features as the original, and a model from it with random weights."""

import copy
import re

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.engine.hf.structure import text_parameters
from longspan.engine.hf.vision import vision_parts
from longspan.engine.selfcheck.sizes import VOCABULARY, Shrink, shrink_values
from longspan.utils.devices import GIB, free_memory

__all__ = ["VOCABULARY", "shrunk", "small_model", "text_size", "weightless", "with_text"]

_SMALL = 5e7  # a copy with more parameters than this is built only if enough RAM is free
_BYTES = 32  # bytes per parameter: the weight and three gradients in fp32, doubled for safety
_HOLLOW = 2**15  # outside the language model, a tensor with at least this many elements gets no real memory


def shrunk(config: PreTrainedConfig, shrink: Shrink | None = None) -> PreTrainedConfig:
    """Return a copy of `config` with small sizes.

    The copy may be invalid, if the family's sizes depend on each other in ways that their names do not show.
    """
    text, shrink = config.get_text_config(decoder=True), shrink or Shrink()
    if not any(x is text for x in vars(config).values()):
        values = config.to_dict()
        return type(config).from_dict(copy.deepcopy(shrink_values(values, values, shrink)))
    # Vision and audio towers keep their sizes, which have many constraints. Text never passes through them, so
    # `small_model` gives their weights no real memory.
    small = with_text(config, shrunk(text, shrink))
    own = {name: x for name, x in vars(small).items() if not isinstance(x, dict | PreTrainedConfig)}
    vars(small).update(shrink_values(own, text.to_dict(), shrink))
    vars(small).pop("quantization_config", None)
    return small


def with_text(config: PreTrainedConfig, text: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of `config` in which `text` is the language model's configuration."""
    return copy.deepcopy(config, {id(config.get_text_config(decoder=True)): text})


def weightless(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return kind._from_config(config, attn_implementation="eager", dtype=torch.float32)


def text_size(model: PreTrainedModel) -> int:
    return sum(x.numel() for x in text_parameters(model))


def small_model(
    kind: type[PreTrainedModel], config: PreTrainedConfig, seed: int = 0, has_tower: bool = False
) -> PreTrainedModel:
    """Build a model in fp32 with eager attention, with random weights large enough to expose a wrong mask or state.

    Unless `has_tower` is set, a vision tower gets no real weights. An audio tower never does.
    """
    generator, model = torch.Generator().manual_seed(seed), weightless(kind, config)
    used = text_parameters(model).union(*(vision_parts(model) if has_tower else ()))
    if (count := sum(x.numel() for x in used)) > _SMALL and count * _BYTES > free_memory(torch.device("cpu")):
        raise ValueError(f"it needs {count * _BYTES / GIB:.0f} GiB of free CPU memory")
    with torch.device("cpu"), torch.random.fork_rng([]):
        if count < model.num_parameters():
            _fill_all_but_towers(model, used)
        else:
            model = kind._from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)
    # Scale down each layer's output. Otherwise a deep model would amplify rounding errors until the check failed.
    depth = getattr(config.get_text_config(), "num_hidden_layers", 1)
    ending_in_norms = tuple(
        name.split("post_feedforward")[0] for name in model.state_dict() if "post_feedforward" in name
    )
    norms, matrices = r"post_(attention|feedforward)_layernorm\.weight$", r"(o|out|down)_proj(\.weight)?$"
    with torch.no_grad():
        for name, x in model.named_parameters():
            if 0 in x.stride():  # a placeholder with no real memory
                continue
            noise = torch.randn(x.shape, generator=generator, device="cpu")
            if name.endswith(("A_log", "dt_bias")):  # decay slowly, or a state lost between tiles would go unnoticed
                x.copy_(noise / 2 - 1)
            else:
                x.copy_(noise * x.shape[-1] ** -0.5 if x.ndim > 1 else x + noise / 5)
            x /= 2 * depth if re.search(norms if name.startswith(ending_in_norms) else matrices, name) else 1
    return model.train()


def _fill_all_but_towers(model: PreTrainedModel, used: set[nn.Parameter]) -> None:
    """Allocate a weightless model's tensors. Those of towers that are not `used` become frozen views of one zero."""
    towers = [x for x in model.modules() if isinstance(x, PreTrainedModel) and used.isdisjoint(x.parameters())]
    hollow = {x for tower in towers for x in (*tower.parameters(), *tower.buffers())}
    hollow |= {x for x in model.parameters() if x not in used and x.numel() >= _HOLLOW}
    solid = {*model.parameters(), *model.buffers()} - hollow
    _replace_tensors(model, {x: torch.zeros(x.shape, dtype=x.dtype) for x in solid}, trains=True)
    model.initialize_weights()  # this also initialises buffers, as loading a checkpoint does
    _replace_tensors(model, {x: torch.zeros((), dtype=x.dtype).expand(x.shape) for x in hollow}, trains=False)


def _replace_tensors(model: nn.Module, new: dict[Tensor, Tensor], trains: bool) -> None:
    """Replace the model's parameters and buffers according to the mapping `new`. Tied weights stay tied."""
    weights = {x: nn.Parameter(new[x], trains and x.requires_grad) for x in model.parameters() if x in new}
    for module in model.modules():
        module._parameters.update({name: weights[x] for name, x in module._parameters.items() if x in weights})
        module._buffers.update({name: new[x] for name, x in module._buffers.items() if x in new})
