"""One row's loss and gradients, from the stock model on one device and from the engine on all ranks."""

import zlib
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longspan.batch.row import IGNORE, Row
from longspan.engine.hf.delta_rule import forward_with, rule_mixers
from longspan.engine.hf.structure import layers_of
from longspan.engine.selfcheck.grad_diff import LossAndGradients
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.launch.world import World
from longspan.models.blueprint import Blueprint
from longspan.models.build import build_model, build_share
from longspan.models.runners.choose import choose_runner
from longspan.objectives.losses import kto_losses, nll_weight, pair_losses
from longspan.options.schema import WorkloadOptions
from longspan.parallel.shard_spec import ShardSpec, local
from longspan.utils.swap import swapped

_FP16_SCALE = 1024.0


def stock_results(blueprint: Blueprint, ids: Tensor) -> tuple[LossAndGradients, LossAndGradients | None]:
    """With eager attention, and with SDPA if the model has it."""
    plain = blueprint.options.updated(engine="stock", attn_impl="eager", tp_size=1, shard="none")
    model = build_model(blueprint.source, plain, blueprint.placement)
    lm = model.get_base_model() if isinstance(model, PeftModel) else model
    _set_going(model, ShardSpec())

    def run() -> LossAndGradients:
        with ExitStack() as stack:  # transformers' own checkpointing works only with dropout on
            for layer in layers_of(lm):
                stack.enter_context(swapped(layer, "forward", partial(checkpoint, layer.forward, use_reentrant=False)))
                for mixer, rule in rule_mixers(layer):  # or a fault of FLA's would be on both sides
                    stack.enter_context(swapped(mixer, "forward", forward_with(mixer, rule, rule.plain)))
            if plain.rlhf_type:
                loss = _preference_loss(model, plain, ids)
            else:
                loss = model(input_ids=ids, labels=ids, use_cache=False, **_balancing(blueprint)).loss
            (loss * _scale(blueprint)).backward()
        return _unscaled(LossAndGradients.take(loss.item(), model), blueprint)

    eager = run()
    if not lm._supports_sdpa:
        return eager, None
    lm.set_attn_implementation("sdpa")
    return eager, run()


def tiled_result(blueprint: Blueprint, ids: Tensor, world: World) -> LossAndGradients:
    """As a step of `sft` finds them, with the row once in each data-parallel group. Only the leader gets gradients."""
    options, device = blueprint.options, blueprint.placement.device
    layout = world.lay_out(options.sequence_parallel_size, device, options.tp_size, options.shard != "none")
    parallelism, quiet = Parallelism.for_training(layout, blueprint.grid), not world.leads
    model, shard_spec = build_share(
        blueprint.source, options, blueprint.placement, layout, quiet=quiet, parallelism=parallelism
    )
    trained = _set_going(model, shard_spec)
    shares = {"num_items_in_batch": (ids.numel() - 1) * layout.data_size, "balance_weight": 1 / layout.data_size}
    if options.rlhf_type:
        loss = _preference_loss(model, options, ids) / layout.data_size
        loss = loss - loss.detach() * (1 - 1 / layout.sequence.size)  # of which every rank has the whole value
    else:
        loss = model(input_ids=ids, labels=ids, **shares, **_balancing(blueprint)).loss
    (loss * _scale(blueprint)).backward()

    parts = {name: local(x) for name, x in trained.items()}
    for name, part in parts.items():
        part.grad_dtype, gradient = torch.float32, trained[name].grad
        part.grad = None if gradient is None else local(gradient)
    shard_spec.sum_gradients(parts, device)
    wholes = ((name, shard_spec.whole(name, x.grad, device)) for name, x in parts.items() if x.grad is not None)
    gradients = {name: whole.cpu() for name, whole in wholes if world.leads}
    (losses,) = world.everyone.compare([0 if layout.tensor.rank else loss.item()], device)
    return _unscaled(LossAndGradients(sum(losses), gradients), blueprint)


def _preference_loss(model: nn.Module, options: WorkloadOptions, ids: Tensor) -> Tensor:
    """Of two replies: the last quarter of `ids`, and the same backwards. The reference is close to the model."""
    tokens, prompt = ids[0].cpu().numpy().astype(np.int32), ids.shape[1] * 3 // 4
    both = tokens, np.concatenate([tokens[:prompt], tokens[prompt:][::-1]])
    rows = [Row(x, np.where(np.arange(len(x)) < prompt, IGNORE, x), "") for x in both]
    balances = bool(options.router_aux_loss_coef)
    scores = choose_runner(options).scores(model, rows, [0, 0], ids.device, balances, lambda _: None)
    logps = torch.stack([each.sum(dtype=torch.float64) for each in scores.logprobs])
    reference = (logps.detach() - logps.new_tensor([1, -1])) * options.has_reference
    if options.is_paired:
        lengths = torch.full_like(logps, len(tokens) - prompt)
        loss = pair_losses(options, logps[None], lengths[None], reference[None])[0].sum()
        loss = loss - nll_weight(options) * logps[0] / lengths[0]
    else:
        loss = kto_losses(options, logps - reference, logps.new_tensor([1, 0]).bool(), 0).mean()
    return loss if scores.balance is None else loss + options.router_aux_loss_coef * scores.balance


def _set_going(model: nn.Module, shard_spec: ShardSpec) -> dict[str, nn.Parameter]:
    """Switch dropout off, and move each LoRA B from zero, where it would hide A's gradient. Returns what trains."""
    trained = {name: x for name, x in model.eval().named_parameters() if x.requires_grad}
    for name, parameter in trained.items():
        parameter.grad_dtype = torch.float32
        if ".lora_B." in name or ".lora_embedding_A." in name:
            partition, generator = (
                shard_spec.partitions.get(name),
                torch.Generator().manual_seed(zlib.crc32(name.encode())),
            )
            whole = (
                torch.randn(partition.shape if partition else parameter.shape, generator=generator, device="cpu") / 500
            )
            local(parameter).copy_(whole[shard_spec.box(name)] if partition else whole)
    return trained


def _balancing(blueprint: Blueprint) -> dict[str, bool]:
    return {"output_router_logits": True} if blueprint.options.router_aux_loss_coef else {}


def _scale(blueprint: Blueprint) -> float:
    return _FP16_SCALE if blueprint.placement.dtype == torch.float16 else 1.0


def _unscaled(result: LossAndGradients, blueprint: Blueprint) -> LossAndGradients:
    for gradient in result.gradients.values():
        gradient /= _scale(blueprint)
    return result
