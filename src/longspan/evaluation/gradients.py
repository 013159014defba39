"""The loss and gradients of one row for `verify`: from the stock model on one device, and the engine on all ranks."""

import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longspan.batch.row import Row
from longspan.dataset.sharing.calls import Call
from longspan.engine.hf.delta_rule import forward_with, rule_mixers
from longspan.engine.hf.structure import layers_of
from longspan.engine.selfcheck.grad_diff import LossAndGradients
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.launch.world import World
from longspan.models.blueprint import Blueprint
from longspan.models.build import load_model
from longspan.models.runner import choose_runner
from longspan.objectives.base import Forward, objective_for
from longspan.objectives.scoring import Scorer, row_key
from longspan.options.schema import WorkloadOptions
from longspan.parallel.layout import Layout
from longspan.parallel.shard_spec import ShardSpec, local
from longspan.utils.swap import swapped

_FP16_SCALE = 1024.0


def stock_results(blueprint: Blueprint, rows: Sequence[Row]) -> tuple[LossAndGradients, LossAndGradients | None]:
    """The stock model's loss and gradients with eager attention, and with SDPA (None if the model lacks SDPA)."""
    plain = blueprint.options.updated(engine="stock", attn_impl="eager", tp_size=1, shard="none")
    model, _ = load_model(blueprint.source, plain, blueprint.placement)
    lm = model.get_base_model() if isinstance(model, PeftModel) else model
    _set_going(model, ShardSpec())

    def run() -> LossAndGradients:
        with ExitStack() as stack:  # transformers checkpoints only in training mode, where dropout is on
            for layer in layers_of(lm):
                stack.enter_context(swapped(layer, "forward", partial(checkpoint, layer.forward, use_reentrant=False)))
                for mixer, rule in rule_mixers(layer):  # avoid FLA's kernels here, or their bugs would cancel out
                    stack.enter_context(swapped(mixer, "forward", forward_with(mixer, rule, rule.plain)))
            loss = _sample_loss(model, plain, rows, World(), Layout())
            (loss * _scale(blueprint)).backward()
        return _unscaled(LossAndGradients.take(loss.item(), model), blueprint)

    eager = run()
    if not lm._supports_sdpa:
        return eager, None
    lm.set_attn_implementation("sdpa")
    return eager, run()


def tiled_result(blueprint: Blueprint, rows: Sequence[Row], world: World) -> LossAndGradients:
    """The engine's loss and gradients, computed as in a training step. Only the main process gets the gradients.

    Every data-parallel group runs the same row once.
    """
    options, device = blueprint.options, blueprint.placement.device
    layout = world.lay_out(options.sequence_parallel_size, device, options.tp_size, options.shard != "none")
    parallelism, quiet = Parallelism.for_training(layout, blueprint.grid), not world.leads
    model, shard_spec = load_model(
        blueprint.source, options, blueprint.placement, layout, quiet=quiet, parallelism=parallelism
    )
    trained = _set_going(model, shard_spec)
    loss = _sample_loss(model, options, rows, world, layout)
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


def _sample_loss(
    model: nn.Module, options: WorkloadOptions, rows: Sequence[Row], world: World, layout: Layout
) -> Tensor:
    """This rank's part of the loss of a step in which every data-parallel group has the same `rows`."""
    objective = objective_for(options)
    documents = [document for row in rows for document in row.documents()]
    score, reference = Scorer(model, options, world, layout, None), {}
    if options.objective.needs_reference:  # fake reference scores near the model's, so the loss is not saturated
        found = score(rows)
        reference = {key: found[key] - (-1) ** at for at, key in enumerate(map(row_key, documents))}
    call, labelled = Call(documents, 0, [0] * len(documents)), sum(row.trained for row in documents) * layout.data_size
    forward = Forward(model, choose_runner(options), call, labelled, options.router_aux_loss_coef, layout.sequence.size)
    return objective.step_loss([*rows] * layout.data_size, score, reference).of(forward)[0]


def _set_going(model: nn.Module, shard_spec: ShardSpec) -> dict[str, nn.Parameter]:
    """Switch dropout off, and fill each LoRA B matrix with small random values. Returns the trainable parameters.

    B starts at zero, which would make A's gradient zero and hide any error in it. So does a classifier's new head.
    """
    trained = {name: x for name, x in model.eval().named_parameters() if x.requires_grad}
    for name, parameter in trained.items():
        parameter.grad_dtype = torch.float32
        if ".lora_B." in name or ".lora_embedding_A." in name or "score" in name.split("."):
            partition, generator = (
                shard_spec.partitions.get(name),
                torch.Generator().manual_seed(zlib.crc32(name.encode())),
            )
            whole = (
                torch.randn(partition.shape if partition else parameter.shape, generator=generator, device="cpu") / 500
            )
            local(parameter).copy_(whole[shard_spec.box(name)] if partition else whole)
    return trained


def _scale(blueprint: Blueprint) -> float:
    return _FP16_SCALE if blueprint.placement.dtype == torch.float16 else 1.0


def _unscaled(result: LossAndGradients, blueprint: Blueprint) -> LossAndGradients:
    for gradient in result.gradients.values():
        gradient /= _scale(blueprint)
    return result
