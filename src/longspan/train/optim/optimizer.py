"""The weight update: unscale the gradients, clip them and step. All of it is in fp32, whatever the model's dtype."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from longspan.models.galore import Projection, projected_names
from longspan.models.lora import tied_transposes
from longspan.models.quantise import with_exact_state
from longspan.options.schema import BuildOptions
from longspan.parallel.shard_spec import ShardSpec, local
from longspan.train.optim.schedule import make_schedule
from longspan.utils.errors import Refused

WEIGHT_SHAPED = ("master", "exp_avg", "exp_avg_sq", "state1", "state2")
_STEADY_STEPS = 2000
_LEAST = 2**-4


class Optimizer:
    """Updates the trainable parameters. A half-precision parameter has an fp32 master copy and an fp32 gradient.

    Updates go to the master, because bf16 has only 8 bits of precision: an update under 0.2% of a weight would be
    rounded away. Masters and optimizer state are plain tensors that hold this rank's shards, so the update is the same
    however the model is sharded.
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
        # An fp32 parameter that is already on `home` is its own master: no copy is made.
        self.masters = {name: local(parameter).to(home, torch.float32) for name, parameter in self._parameters.items()}
        for parameter in self._parameters.values():
            parameter.grad_dtype = torch.float32
        divided = ((name, x) for name, x in model.named_parameters() if name in self.shard_spec.partitions)
        self.parts = {name: local(x) for name, x in divided} | self.masters  # for saving; includes frozen parameters
        self._scale = LossScale.start(torch.float16 in (first.dtype, getattr(torch, options.torch_dtype, None)))
        self._max_norm = options.max_grad_norm
        self.is_whole = True  # False during an update, and after an update that left a NaN or infinite weight

        self._options, self._transposes = options, tied_transposes(model)
        projected = sorted(projected_names(model)) if options.use_galore else []
        self._projections = {name: Projection(self.masters[name], options.galore_rank) for name in projected}
        # The tensors that the inner optimizer updates and keeps state for. For a GaLore matrix that is its low-rank
        # projection, and `Projection.apply` does the weight decay.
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
                # Keep this embedding's state in fp32: bitsandbytes uses existing state in whatever dtype it has. Its
                # own override for this would affect the whole process.
                self._inner.state[table] = {"step": 0, **{x: torch.zeros_like(table) for x in ("state1", "state2")}}
        else:  # fused, because the other implementations allocate temporaries as large as the parameters
            self._inner = torch.optim.AdamW(groups, lr=1.0, fused=True, **adam)
        self._schedule = make_schedule(options, total_steps)

    @property
    def can_retry(self) -> bool:
        """Whether a step with non-finite gradients is worth repeating: in fp16, until the loss scale is too low."""
        return self._scale.can_retry

    def learning_rate(self, step: int) -> float:
        """The learning rate of the next step, when `step` steps have finished."""
        return self._peak_rate * self._schedule(step)

    def backward(self, loss: Tensor) -> None:
        # Run the backward pass on this thread, so that Ctrl-C can interrupt it. On a GPU it can take minutes.
        with torch.autograd.set_multithreading_enabled(False):
            (loss * self._scale.factor).backward()

    def has_overflowed(self) -> bool:
        """Whether any of this rank's gradients so far is not finite."""
        gradients = [local(x.grad) for x in self._parameters.values() if x.grad is not None]
        return not nn.utils.get_total_norm([x for x in gradients if x.numel()]).isfinite()

    def sum_gradients(self) -> None:
        """Sum the gradients over all ranks, once per step. Each rank's loss is already its share of the mean."""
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
        """Update the weights. Returns the gradient norm before clipping; if that is not finite, nothing is updated."""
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
        """The state to save: the loss scale, and tensors named `<kind>/<parameter>` (`exp_avg/lm_head.weight`)."""
        tensors = {f"master/{name}": master for name, master in self.masters.items() if with_masters}
        for name, stepped in self._stepped.items():
            for kind, value in self._inner.state.get(stepped, {}).items():
                # The step count of bitsandbytes is a Python int. Its two code books (qmap) are shared by all
                # parameters, so they are cloned.
                tensors[f"{kind}/{name}"] = value.clone() if kind.startswith("qmap") else torch.as_tensor(value)
        tensors |= {f"basis/{name}": x.basis for name, x in self._projections.items() if x.basis is not None}
        if self._scale.is_on:
            tensors["loss_scale"] = torch.tensor([self._scale.factor, self._scale.steady], dtype=torch.float64)
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        """Load what `state` returned. `tensors` is emptied on the way, so that the state is never in memory twice."""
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
        """Whether the model's weights are finite. A finite fp32 master can still overflow in float16.

        Only each tensor's minimum and maximum are tested, which needs no temporary of the tensor's size.
        """
        parts = [local(parameter) for parameter in self._parameters.values()]
        extremes = [extreme.float() for part in parts if part.numel() for extreme in part.aminmax()]
        return not extremes or bool(torch.stack(extremes).isfinite().all())

    @torch.no_grad()
    def _round_into_model(self) -> None:
        for name, parameter in self._parameters.items():
            if (part := local(parameter)).data_ptr() != self.masters[name].data_ptr():
                part.copy_(self.masters[name])


@dataclass
class LossScale:
    is_on: bool
    factor: float = 1.0
    steady: int = 0  # steps since `factor` last changed

    @classmethod
    def start(cls, is_on: bool) -> "LossScale":
        return cls(is_on, 2.0**16 if is_on else 1.0)

    @property
    def can_retry(self) -> bool:
        return self.is_on and self.factor >= _LEAST

    def update(self, is_finite: bool) -> None:
        """Double the scale after 2,000 steps without an overflow, and quarter it after an overflow.

        The scale falls fast because a step that overflows is repeated, which is costly on long rows.
        """
        self.steady = (self.steady + 1) % _STEADY_STEPS if is_finite else 0
        if self.is_on and not self.steady:
            self.factor *= 2 if is_finite else 0.25
