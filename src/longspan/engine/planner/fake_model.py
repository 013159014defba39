"""A copy of a model for tracing: its own modules and code, with fake tensors that have shapes and no memory."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import PreTrainedModel

from longspan.engine.fused.experts import experts_forward, usual_experts
from longspan.engine.fused.known_parts import gate_of, norm_form
from longspan.engine.hf.delta_rule import forward_with, heads_of, piece_size, rule_mixers
from longspan.engine.hf.dequantising import connect_experts
from longspan.engine.hf.quantised import PackedLinear, bits_of
from longspan.engine.hf.structure import layers_of, text_config
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.meter import Meter
from longspan.engine.planner.rule_stand_in import traced_rules
from longspan.engine.planner.stand_ins import FusedExperts, PlainExperts, fused_gated_norm, fused_norm
from longspan.parallel.fsdp_hooks import is_sharded

# Settings forced on the copy. With other values the model would read tensor data, which fake tensors do not have. These
# settings make no difference to memory.
_NUMBERLESS = {"rope_type": "default", "attention_dropout": 0.0}


def make_fake_model(spec: TraceSpec, mode: FakeTensorMode, depths: Container[int], meter: Meter) -> PreTrainedModel:
    """Return a fake copy of the model: on the CPU, in training mode and without the caller's hooks.

    Only the layers at `depths` are copied, and the others are left empty. Kernels are replaced by stand-ins, which tell
    `meter` how much work the real kernels would do.
    """
    model, on_gpu, dtype = spec.model, spec.device_type != "cpu", spec.autocast or spec.model.dtype
    config = copy.deepcopy(model.config)
    config.quantization_config = None
    configs = {id(model.config): config, id(text_config(model)): config.get_text_config(decoder=True)}
    inner = set(layers_of(model).modules())
    skipped = {layer for depth, layer in enumerate(layers_of(model)) if depth not in depths}
    # LoRA's dropout modules stay as they are, because `fused/lora.py` runs them.
    of_adapters = {x for module in inner for x in getattr(module, "lora_dropout", {}).values()}
    experts = {x for layer in layers_of(model) for x in usual_experts(layer, text_config(model))}
    routes: Any = partial(FusedExperts, meter) if spec.experts else PlainExperts
    fakes: dict[int, Tensor] = {}

    def fake(x: Tensor | None) -> Tensor | None:
        if x is not None and id(x) not in fakes:
            with mode:
                stored = model.dtype if is_sharded(x) and x.is_floating_point() else x.dtype
                made = torch.empty(getattr(x, "ds_shape", x.shape), dtype=stored, device="cpu")
                fakes[id(x)] = nn.Parameter(made, x.requires_grad) if isinstance(x, nn.Parameter) else made
        return None if x is None else fakes[id(x)]

    def kind_of(module: Any) -> type:
        is_frozen = type(module) is nn.Linear and not module.weight.requires_grad
        if bits_of(module) or (spec.packed and is_frozen and module in inner):
            return PackedLinear
        return _GpuDropout if on_gpu and type(module) is nn.Dropout and module not in of_adapters else type(module)

    def fake_module(module: Any) -> Any:
        new: Any = object.__new__(kind_of(module))
        for name, value in vars(module).items():
            if isinstance(value, dict) and "hooks" in name:
                vars(new)[name] = OrderedDict()
            elif name not in ("forward", "_longspan"):
                vars(new)[name] = configs.get(id(value), value)
        for name in _NUMBERLESS.keys() & vars(module):
            old = vars(module)[name]
            vars(new)[name] = dict.fromkeys(old, _NUMBERLESS[name]) if isinstance(old, dict) else _NUMBERLESS[name]
        if isinstance(module, nn.Embedding):  # the sparse gradient would read the ids to look for `padding_idx`
            new.padding_idx = None
        if module in skipped:
            vars(new).update(_parameters={}, _buffers={}, _modules={})
            return new
        if spec.liger and module in inner and norm_form(module):
            vars(new)["forward"] = partial(fused_norm, new)
        if spec.liger and gate_of(module):
            vars(new)["forward"] = partial(fused_gated_norm, new)
        down = getattr(getattr(module, "quantised", module), "down_proj", None)
        are_experts = len(getattr(down, "shape", ())) == 3
        if module in experts:
            vars(new)["forward"] = partial(experts_forward, new, routes=routes)
        # Its `forward` takes the router's choices.
        elif are_experts and len(inspect.signature(type(module).forward).parameters) > 2:
            vars(new)["forward"] = partial(_one_expert, new)
        vars(new)["_parameters"] = {name: fake(x) for name, x in module._parameters.items()}
        if bits_of(module):  # DoRA reads the weight matrix, so give it one of the unquantised shape
            shape = module.out_features, module.in_features
            with mode:
                new._parameters["weight"] = nn.Parameter(torch.empty(shape, dtype=model.dtype, device="cpu"), False)
        vars(new)["_buffers"] = {name: fake(x) for name, x in module._buffers.items()}
        vars(new)["_modules"] = {name: x if x is None else fake_module(x) for name, x in module._modules.items()}
        return new

    copied = fake_module(model)
    connect_experts(copied)
    for mixer, rule in (each for layer in layers_of(copied) for each in rule_mixers(layer)):
        rules = traced_rules(rule, heads_of(mixer), dtype, spec.fla, piece_size(spec.device_type), meter)
        vars(mixer)["forward"] = forward_with(mixer, rule, rules)
    return copied.train()


def _one_expert(experts: Any, hidden_states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Run an MoE block with every token sent to the first expert, which takes the same memory and FLOPs.

    Real routing needs the tensors' values, which a trace does not have.
    """
    gated = hasattr(experts, "gate_up_proj")
    up, down = (x[0] for x in (experts.gate_up_proj if gated else experts.up_proj, experts.down_proj))
    up, down = (up, down) if getattr(experts, "is_transposed", False) else (up.t(), down.t())
    wide = hidden_states.repeat(chosen.shape[-1], 1) @ up
    if gated and hasattr(experts, "_apply_gate"):
        narrow = experts._apply_gate(wide)
    else:
        narrow = nn.functional.silu(wide[:, : len(down)]) * wide[:, -len(down) :]
    return ((narrow @ down).view(*weights.shape, -1) * weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


class _GpuDropout(nn.Dropout):
    """Dropout with a one-byte mask, as on a GPU. On a CPU, `nn.Dropout` makes a mask in the input's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.native_dropout(x, self.p, True)[0] if self.p else x
