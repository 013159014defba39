"""Find a model's parts and sizes. Names differ between families, so parts are found by their structure."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

CLASSIFIER = "ForSequenceClassification"  # how the name of a classifier's class ends
EXPERTS_NAME = "longspan"  # of the fused experts, in transformers' registry of implementations


class Stack(NamedTuple):
    """A model's decoder layers, and where they are kept: `layers` is `getattr(owner, name)`."""

    owner: nn.Module
    name: str
    layers: nn.ModuleList


def text_config(model: PreTrainedModel) -> PreTrainedConfig:
    """Return the language model's config. In a multimodal model, that is a sub-config."""
    return model.config.get_text_config(decoder=True)


def text_only(config: PreTrainedConfig) -> AbstractContextManager[None]:
    """Return a context that turns off bidirectional attention for images, for a call that has only text.

    Gemma 4's unified class would otherwise ask for a mask with bidirectional image tokens, even without images.
    """
    is_for_images = getattr(config, "use_bidirectional_attention", None) == "vision"
    return swapped(config, "use_bidirectional_attention", None) if is_for_images else nullcontext()


def is_classifier(model: nn.Module) -> bool:
    """Whether `model` is a decoder with a `score` head in place of its LM head, as a reward model is."""
    return "score" in model._modules and any(x.__name__.endswith(CLASSIFIER) for x in type(model).__mro__)


def head_of(model: PreTrainedModel) -> Any:
    """Return the module that computes the logits, or None."""
    return model.score if is_classifier(model) else model.get_output_embeddings()


def decoder_of(model: PreTrainedModel) -> Any:
    decoder = model.get_decoder()
    if not hasattr(decoder, "lm_head"):
        return decoder
    return next((x for x in decoder.children() if isinstance(x, PreTrainedModel)), decoder)


def backbone_of(model: PreTrainedModel) -> Any:
    """Return the module that trainers call for the last hidden states. In a multimodal model it wraps the decoder."""
    return decoder_of(model) if model.base_model is model else model.base_model


def stack_of(model: PreTrainedModel) -> Stack:
    count, owners = getattr(text_config(model), "num_hidden_layers", None), [decoder_of(model)]
    for owner in owners:
        for name, child in owner.named_children():
            if isinstance(child, nn.ModuleList) and len(child) == count:
                return Stack(owner, name, child)
            owners.append(child)
    raise Refused(f"{type(model).__name__} has no list of num_hidden_layers decoder layers")


def layers_of(model: PreTrainedModel) -> nn.ModuleList:
    return stack_of(model).layers


def text_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the parameters that text passes through, which leaves out any vision or audio tower."""
    if text_config(model) is model.config:
        return set(model.parameters())
    return {*decoder_of(model).parameters(), *head_of(model).parameters()}


def has_stacked_experts(model: PreTrainedModel) -> bool:
    return any("experts" in name and x.ndim == 3 for name, x in model.named_parameters())


def kinds_of_layers(model: PreTrainedModel) -> dict[int, int]:
    """Map the index of the first layer of each kind to the number of layers of that kind."""
    return dict(Counter(first_of_kind(model)))


def first_of_kind(model: PreTrainedModel) -> list[int]:
    """Return, for each layer, the index of the first layer with the same type, parameter shapes and boolean flags."""
    firsts: dict[object, int] = {}
    found = []
    types = getattr(text_config(model), "layer_types", None)
    for depth, layer in enumerate(layers_of(model)):
        shapes = tuple((name, x.shape) for name, x in layer.named_parameters())
        switches = tuple(x for child in layer.children() for x in vars(child).values() if isinstance(x, bool))
        found.append(firsts.setdefault((types and types[depth], shapes, switches), depth))
    return found


def residual_width(config: PreTrainedConfig) -> int:
    """Return the width of the hidden states between layers. Some models have several residual streams side by side."""
    return config.hidden_size * getattr(config, "hc_count", 1)


class Sizes(NamedTuple):
    """The sizes from a model's config that estimates need. Where layers differ, each is the largest."""

    heads: int
    kv_heads: int
    head: int
    mlp: int  # the MLP's inner width; with experts, the total width of those that one token is routed to


def sizes_of(config: PreTrainedConfig) -> Sizes:
    config = config.get_text_config(decoder=True)
    given = vars(config)

    def most(*names: str) -> int:
        sizes = []
        for name in names:
            value = given.get(config.attribute_map.get(name, name))
            sizes += value if isinstance(value, list) else [value]  # some configs give a value per layer
        return max(filter(None, sizes), default=0)

    heads = most("num_attention_heads") or 1
    head = most("head_dim", "global_head_dim", "qk_head_dim") or config.hidden_size // heads
    dense = most("intermediate_size", "n_inner", "ffn_dim") or 4 * config.hidden_size
    experts = most("num_experts_per_tok", "top_k_experts") * (most("moe_intermediate_size") or dense)
    if nested := given.get("ffn_config"):  # DBRX
        experts = getattr(nested, "moe_top_k", 1) * getattr(nested, "ffn_hidden_size", 0)
    return Sizes(heads, most("num_key_value_heads") or heads, head, max(dense, experts))


def keys_seen(config: PreTrainedConfig, length: float) -> list[float]:
    """Return, for each layer, how many keys an average query attends to in a row of `length` tokens."""
    window = min(getattr(config, "sliding_window", None) or length, length / 2)
    chunk = min(getattr(config, "attention_chunk_size", None) or length, length) / 2
    seen = {"sliding_attention": window, "chunked_attention": chunk}
    seen |= dict.fromkeys(("linear_attention", "conv", "mlp", "moe"), 0)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [seen.get(kind, length / 2) for kind in kinds]


def count_experts(config: PreTrainedConfig) -> int:
    """Return the number of experts in one layer, or 0 for a dense model."""
    counts = (getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    return next((x for x in counts if isinstance(x, int)), 0)


def sparsity(config: PreTrainedConfig) -> float:
    """Return total experts / experts per token: 16 if a token uses 8 of 128, and 1 for a dense model."""
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    return max(count_experts(config) / chosen, 1) if isinstance(chosen, int) and chosen else 1
