"""The update: unscale, clip, step, all in fp32 whatever the model's dtype."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from longspan.errors import Refused
from longspan.models.galore import Projection, projected_names
from longspan.models.quantise import with_exact_state
from longspan.options.schema import SftOptions
from longspan.parallel.ranks import Ranks

_LEAST_LOSS_SCALE = 2**-4
_WEIGHT_SHAPED = ("master", "exp_avg", "exp_avg_sq", "state1", "state2")


class Optimizer:
    """A half-precision parameter has an fp32 master, which takes the updates, and an fp32 gradient.

    bf16 has 8 bits of precision: added to the parameter itself, an update under 0.2% of it would be rounded away.
    """

    def __init__(self, model: nn.Module, options: SftOptions, total_steps: int) -> None:
        self._parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        # For an fp32 parameter the master is the same memory.
        self.masters = {name: parameter.detach().float() for name, parameter in self._parameters.items()}
        for parameter in self._parameters.values():
            parameter.grad_dtype = torch.float32
        first = next(iter(self._parameters.values()))
        # A step that overflows is repeated, which on long rows is costly, so the scale falls fast.
        self._scaler = torch.amp.GradScaler(
            first.device.type, backoff_factor=0.25, enabled=first.dtype == torch.float16
        )
        self._scaler.scale(first.new_zeros(()))  # sets it up, on a rank that may have no row in its first step
        self._all = torch.optim.SGD(
            self.masters.values()
        )  # never stepped: the scaler takes gradients from an optimizer
        self._max_norm = options.max_grad_norm
        self.is_whole = True  # False while some weights have had an update and others have not

        self._options = options
        projected = sorted(projected_names(model)) if options.use_galore else []
        self._projections = {name: Projection(self.masters[name], options.galore_rank) for name in projected}
        # What the inner optimizer updates and keeps state for. A projected matrix decays outside it.
        self._stepped = self.masters | {name: each.proxy for name, each in self._projections.items()}
        decays = {name: x.ndim > 1 and name not in self._projections for name, x in self._stepped.items()}
        groups = [
            {"params": [x for name, x in self._stepped.items() if decays[name] == on], "weight_decay": rate}
            for on, rate in ((True, options.weight_decay), (False, 0.0))
        ]
        self._peak_rate = options.learning_rate or 0.0
        self._inner: torch.optim.Optimizer
        if options.optim == "sgd":
            self._inner = torch.optim.SGD(groups, lr=1.0, foreach=False)
        elif options.optim == "adamw_8bit":
            from bitsandbytes.optim import AdamW8bit

            self._inner = AdamW8bit(groups, lr=1.0, betas=(options.adam_beta1, options.adam_beta2))
            for table in (self._stepped[name] for name in with_exact_state(model) & self._stepped.keys()):
                # State that exists is used in its own dtype. The library's override for this is process-wide.
                self._inner.state[table] = {"step": 0, **{x: torch.zeros_like(table) for x in ("state1", "state2")}}
        else:  # fused, because the other forms allocate temporaries of the parameters' size
            self._inner = torch.optim.AdamW(groups, lr=1.0, betas=(options.adam_beta1, options.adam_beta2), fused=True)
        warmup = math.ceil(options.warmup_ratio * total_steps)
        if options.lr_scheduler_type == "polynomial":  # the one schedule that reads the peak rate
            self._inner.defaults["lr"] = max(self._peak_rate, 1e-6)
        self._schedule = get_scheduler(options.lr_scheduler_type, self._inner, warmup, total_steps).lr_lambdas[0]

    @property
    def can_retry(self) -> bool:
        """Whether gradients that were not finite may be finite under the loss scale as it is now."""
        return self._scaler.is_enabled() and self._scaler.get_scale() >= _LEAST_LOSS_SCALE

    def learning_rate(self, step: int) -> float:
        """The rate of the step that follows `step` finished ones."""
        return self._peak_rate * self._schedule(step)

    def backward(self, loss: Tensor) -> None:
        # On this thread, so that Ctrl-C is heard during a GPU's backward pass, which can take minutes.
        with torch.autograd.set_multithreading_enabled(False):
            self._scaler.scale(loss).backward()

    def sum_gradients(self, ranks: Ranks) -> None:
        """Once a step, over sequence and data ranks together. Each rank's loss is already its share of the mean."""
        parameters = list(self._parameters.values())
        for parameter, total in zip(
            parameters, ranks.sum_gradients([x.grad for x in parameters], parameters), strict=True
        ):
            parameter.grad = total

    def step(self, step: int) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, no weight has changed."""
        for name, parameter in self._parameters.items():
            self.masters[name].grad, parameter.grad = parameter.grad, None
        self._scaler.unscale_(self._all)
        norm = nn.utils.get_total_norm([x.grad for x in self.masters.values() if x.grad is not None])
        if norm.isfinite():
            if self._max_norm:
                nn.utils.clip_grads_with_norm_(self.masters.values(), self._max_norm, norm)
            for group in self._inner.param_groups:
                group["lr"] = self.learning_rate(step)
            self.is_whole = False
            for projection in self._projections.values():
                projection.project(renew=step % self._options.galore_update_proj_gap == 0)
            self._inner.step()
            for projection in self._projections.values():
                projection.apply(self._options.galore_scale, self.learning_rate(step) * self._options.weight_decay)
            self._round_into_model()
            self.is_whole = True
        self._scaler.update()
        self._inner.zero_grad()
        self._all.zero_grad()
        return norm.item()

    def state(self, with_masters: bool) -> dict[str, Tensor]:
        """Tensors named `<kind>/<parameter>`, and the loss scale."""
        tensors = {f"master/{name}": master for name, master in self.masters.items() if with_masters}
        for name, stepped in self._stepped.items():
            for kind, value in self._inner.state.get(stepped, {}).items():
                # bitsandbytes counts steps in a number, and shares its two code books among all tensors.
                tensors[f"{kind}/{name}"] = value.clone() if kind.startswith("qmap") else torch.as_tensor(value)
        tensors |= {f"basis/{name}": x.basis for name, x in self._projections.items() if x.basis is not None}
        if scaler := self._scaler.state_dict():
            tensors["loss_scale"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]], dtype=torch.float64)
        return tensors

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            if kind == "loss_scale":
                scale, steady = value.tolist()
                self._scaler.load_state_dict(
                    self._scaler.state_dict() | {"scale": scale, "_growth_tracker": int(steady)}
                )
                continue
            target = (self.masters if kind == "master" else self._stepped).get(name)
            if target is None or (kind in _WEIGHT_SHAPED and value.shape != target.shape):
                raise Refused(
                    f"The checkpoint's {name} does not fit this model. Resume with the model it was trained on."
                )
            if kind == "master":
                target.copy_(value)
            elif kind == "basis":
                self._projections[name].basis = value.to(target.device, copy=True)
            elif kind == "step" and not value.is_floating_point():
                self._inner.state[target][kind] = int(value)
            else:
                self._inner.state[target][kind] = value.to(target.device, copy=True)
        self._round_into_model()

    @torch.no_grad()
    def _round_into_model(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter.dtype != torch.float32:
                parameter.copy_(self.masters[name])
