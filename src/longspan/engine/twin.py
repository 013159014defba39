"""A model's twin for tracing: its own modules and code, with fake tensors that have shapes and no memory."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import PreTrainedModel

from longspan.engine.quantised import PackedLinear, bits_of
from longspan.engine.swap import swapped_item
from longspan.engine.units import is_sharded

# Other values of these make a model read numbers, which fake tensors lack. They make no difference to its memory.
_NUMBERLESS = {"rope_type": "default", "attention_dropout": 0.0}


def fake_twin(model: PreTrainedModel, mode: FakeTensorMode, depth: int, packed: bool, on_gpu: bool) -> PreTrainedModel:
    """Of the first `depth` layers, on the CPU, in training mode and without the caller's hooks.

    `model` may be real or on the meta device. With `packed`, its layers' frozen matrices count as quantised.
    """
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.quantization_config = depth, None
    inner = set(model.base_model.layers.modules())
    fakes: dict[int, Tensor] = {}

    def fake(x: Tensor | None) -> Tensor | None:
        if x is not None and id(x) not in fakes:
            with mode:
                made = torch.empty(
                    getattr(x, "ds_shape", x.shape), dtype=model.dtype if is_sharded(x) else x.dtype, device="cpu"
                )
                fakes[id(x)] = nn.Parameter(made, x.requires_grad) if isinstance(x, nn.Parameter) else made
        return None if x is None else fakes[id(x)]

    def kind_of(module: Any) -> type:
        is_frozen = type(module) is nn.Linear and not module.weight.requires_grad
        if bits_of(module) or (packed and is_frozen and module in inner):
            return PackedLinear
        return _GpuDropout if on_gpu and type(module) is nn.Dropout else type(module)

    def twin(module: Any) -> Any:
        new: Any = object.__new__(kind_of(module))
        for name, value in vars(module).items():
            if isinstance(value, dict) and "hooks" in name:
                vars(new)[name] = OrderedDict()
            elif name not in ("forward", "_longspan"):
                vars(new)[name] = config if value is model.config else value
        vars(new).update({name: value for name, value in _NUMBERLESS.items() if name in vars(module)})
        vars(new)["_parameters"] = {name: fake(x) for name, x in module._parameters.items()}
        if bits_of(module):  # DoRA reads the matrix
            shape = module.out_features, module.in_features
            with mode:
                new._parameters["weight"] = nn.Parameter(torch.empty(shape, dtype=model.dtype, device="cpu"), False)
        vars(new)["_buffers"] = {name: fake(x) for name, x in module._buffers.items()}
        vars(new)["_modules"] = {name: x if x is None else twin(x) for name, x in module._modules.items()}
        return new

    with swapped_item(model.base_model._modules, "layers", model.base_model.layers[:depth]):
        return twin(model).train()


class _GpuDropout(nn.Dropout):
    """Its mask has a byte for each element. On a CPU the mask has the input's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.native_dropout(x, self.p, True)[0] if self.p else x
