"""Where a model keeps its decoder layers."""

from torch import nn
from transformers import PreTrainedModel


def layers_of(model: PreTrainedModel) -> nn.ModuleList:
    return model.base_model.layers
