"""N-gram embedding tables. A table may be too large for any device, so the model reads it wherever it is stored."""

from torch import nn


def is_table(name: str) -> bool:
    return name.endswith("ngram_embedding.weight")


def device_parameters(root: nn.Module) -> list[nn.Parameter]:
    """The parameters that must be on the device for `root` to run: all except frozen n-gram tables."""
    return [x for name, x in root.named_parameters() if x.requires_grad or not is_table(name)]
