"""The update: unscale, clip, step, all in fp32 whatever the model's dtype."""

from typing import Any

import torch
from torch import Tensor, nn

from longspan.models.galore import Projection, projected_names
from longspan.models.lora import tied_transposes
from longspan.models.quantise import with_exact_state
from longspan.options.schema import BuildOptions
from longspan.parallel.shard_spec import ShardSpec, local
from longspan.train.optim.loss_scale import LossScale
from longspan.train.optim.schedule import make_schedule
from longspan.utils.errors import Refused

WEIGHT_SHAPED = ("master", "exp_avg", "exp_avg_sq", "state1", "state2")


class Optimizer:
    """A half-precision parameter has an fp32 master, which takes the updates, and an fp32 gradient.

    bf16 has 8 bits of precision: added to the parameter itself, an update under 0.2% of it would be rounded away.
    Masters and state are plain tensors of this rank's parts, so the update itself is the same in every layout.
    """

    def __init__(
        self,
        model: nn.Module,
        options: BuildOptions,
        total_steps: int,
        shard_spec: ShardSpec | None = None,
        device: torch.device | None = None,
    ) -> None:
        self._parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        first = next(iter(self._parameters.values()))
        self.shard_spec, self.device = shard_spec or ShardSpec(), device or first.device
        home = "cpu" if options.offload_optimizer else self.device
        # For an fp32 parameter in that place the master is the same memory.
        self.masters = {name: local(parameter).to(home, torch.float32) for name, parameter in self._parameters.items()}
        for parameter in self._parameters.values():
            parameter.grad_dtype = torch.float32
        divided = ((name, x) for name, x in model.named_parameters() if name in self.shard_spec.partitions)
        self.parts = {name: local(x) for name, x in divided} | self.masters  # with the frozen ones, for saving
        self._scale = LossScale.start(torch.float16 in (first.dtype, getattr(torch, options.torch_dtype, None)))
        self._max_norm = options.max_grad_norm
        self.is_whole = True  # False in the middle of an update, and after one that left a weight that is not finite

        self._options, self._transposes = options, tied_transposes(model)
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
        adam: dict[str, Any] = {"betas": (options.adam_beta1, options.adam_beta2), "eps": options.adam_epsilon}
        self._inner: torch.optim.Optimizer
        if options.optim == "sgd":
            self._inner = torch.optim.SGD(groups, lr=1.0, foreach=False)
        elif options.optim == "adamw_8bit":
            from bitsandbytes.optim import AdamW8bit

            self._inner = AdamW8bit(groups, lr=1.0, **adam)
            for table in (self._stepped[name] for name in with_exact_state(model) & self._stepped.keys()):
                # State that exists is used in its own dtype. The library's override for this is process-wide.
                self._inner.state[table] = {"step": 0, **{x: torch.zeros_like(table) for x in ("state1", "state2")}}
        else:  # fused, because the other forms allocate temporaries of the parameters' size
            self._inner = torch.optim.AdamW(groups, lr=1.0, fused=True, **adam)
        self._schedule = make_schedule(options, total_steps)

    @property
    def can_retry(self) -> bool:
        """Whether gradients that were not finite may be finite under the loss scale as it is now."""
        return self._scale.can_retry

    def learning_rate(self, step: int) -> float:
        """The rate of the step that follows `step` finished ones."""
        return self._peak_rate * self._schedule(step)

    def backward(self, loss: Tensor) -> None:
        # On this thread, so that Ctrl-C is heard during a GPU's backward pass, which can take minutes.
        with torch.autograd.set_multithreading_enabled(False):
            (loss * self._scale.factor).backward()

    def has_overflowed(self) -> bool:
        """Whether any of this rank's gradients so far is not finite."""
        gradients = [local(x.grad) for x in self._parameters.values() if x.grad is not None]
        return not nn.utils.get_total_norm([x for x in gradients if x.numel()]).isfinite()

    def sum_gradients(self) -> None:
        """Once a step, over all ranks. Each rank's loss is already its share of the mean."""
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                self.masters[name].grad, parameter.grad = local(parameter.grad).to(self.masters[name].device), None
        self.shard_spec.sum_gradients(self.masters, self.device)
        for name, owner in self._transposes.items():
            theirs, ours = self.masters[name].grad, self.masters[owner].grad
            if theirs is not None:
                self.masters[owner].grad = theirs.t().contiguous() if ours is None else ours.add_(theirs.t())
                self.masters[name].grad = None

    def step(self, step: int) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, no weight has changed."""
        for master in self.masters.values():
            if self._scale.is_on and master.grad is not None:
                master.grad /= self._scale.factor
        norm = self.shard_spec.norm(self.masters, self.device)
        if is_finite := bool(norm.isfinite()):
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
            for name, owner in self._transposes.items():
                self.masters[name].copy_(self.masters[owner].t())
            self._round_into_model()
            self.is_whole = self._are_weights_finite()
        self._scale.update(is_finite)
        for tensor in (*self.masters.values(), *self._stepped.values()):
            tensor.grad = None
        return norm.item()

    def state(self, with_masters: bool) -> dict[str, Tensor]:
        """Tensors named `<kind>/<parameter>`, and the loss scale."""
        tensors = {f"master/{name}": master for name, master in self.masters.items() if with_masters}
        for name, stepped in self._stepped.items():
            for kind, value in self._inner.state.get(stepped, {}).items():
                # bitsandbytes counts steps in a number, and shares its two code books among all tensors.
                tensors[f"{kind}/{name}"] = value.clone() if kind.startswith("qmap") else torch.as_tensor(value)
        tensors |= {f"basis/{name}": x.basis for name, x in self._projections.items() if x.basis is not None}
        if self._scale.is_on:
            tensors["loss_scale"] = torch.tensor([self._scale.factor, self._scale.steady], dtype=torch.float64)
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        """Empties `tensors` as it goes, so that the state never exists twice."""
        while tensors:
            key, value = tensors.popitem()
            kind, _, name = key.partition("/")
            if kind == "loss_scale":
                self._scale = LossScale(True, value[0].item(), int(value[1]))
                continue
            target = (self.masters if kind == "master" else self._stepped).get(name)
            if target is None or (kind in WEIGHT_SHAPED and value.shape != target.shape):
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
    def _are_weights_finite(self) -> bool:
        """As the model holds them, since a finite master can overflow float16. The extremes need no temporary."""
        parts = [local(parameter) for parameter in self._parameters.values()]
        extremes = [extreme.float() for part in parts if part.numel() for extreme in part.aminmax()]
        return not extremes or bool(torch.stack(extremes).isfinite().all())

    @torch.no_grad()
    def _round_into_model(self) -> None:
        for name, parameter in self._parameters.items():
            if (part := local(parameter)).data_ptr() != self.masters[name].data_ptr():
                part.copy_(self.masters[name])
