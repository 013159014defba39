"""N-gram tables. One may be larger than any device, and its model looks up rows wherever it is."""

from torch import nn


def is_table(name: str) -> bool:
    return name.endswith("ngram_embedding.weight")


def device_parameters(root: nn.Module) -> list[nn.Parameter]:
    """Those that have to be on the device to compute: all but frozen tables."""
    return [x for name, x in root.named_parameters() if x.requires_grad or not is_table(name)]
