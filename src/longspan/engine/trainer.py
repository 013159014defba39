"""Sequence parallelism inside transformers' `Trainer`, and so inside TRL's.

All ranks of a group get the same batch, and each rank gets the whole loss and gradient. To `Trainer` this looks like
data parallelism with each batch repeated on several ranks, which leaves every average unchanged. So only two things
are patched: the data loaders, and the gathering of results for metrics.
"""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import Tensor

from longspan.engine.prepare import engine_of
from longspan.parallel.ranks import Ranks
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

AnyTrainer = TypeVar("AnyTrainer", bound=Any)


def share_batches(trainer: AnyTrainer) -> AnyTrainer:
    """Give all ranks of a sequence-parallel group the same batches, in place. Call it on every rank, before `train`.

    The trainer's model must have been prepared with a `group`. A step then has `per_device_train_batch_size` times
    `gradient_accumulation_steps` rows for each group, and not for each rank.
    """
    accelerator = trainer.accelerator
    prepared = next((module for module in trainer.model.modules() if "_longspan" in vars(module)), None)
    if prepared is None or (group := engine_of(prepared).parallelism.ranks.group) is None:
        raise Refused("share_batches needs a model that has a group. Call longspan.prepare(model, group=...) first.")
    if accelerator.dispatch_batches or accelerator.split_batches:
        raise Refused("share_batches cannot work with dispatch_batches or split_batches. Switch them off.")
    own_leader = min(dist.get_process_group_ranks(group))
    leaders, sizes = zip(*Ranks(dist.group.WORLD).gather((own_leader, group.size())), strict=True)
    if len(set(sizes)) > 1:
        raise Refused("share_batches needs groups of equal size, or a larger group's batches would count for more.")
    leaders = tuple(sorted(set(leaders)))
    gather, gather_for_metrics = accelerator.gather, accelerator.gather_for_metrics

    def prepare_loader(loader: Any, device_placement: bool | None = None, **_: Any) -> Any:
        if not getattr(loader, "_is_accelerate_prepared", False):
            loader = prepare_data_loader(
                loader,
                accelerator.device,
                num_processes=len(leaders),
                process_index=leaders.index(own_leader),
                put_on_device=accelerator.device_placement if device_placement is None else device_placement,
                rng_types=accelerator.rng_types.copy(),
                dispatch_batches=False,
                even_batches=accelerator.even_batches,
                use_seedable_sampler=accelerator.use_seedable_sampler,
                data_seed=accelerator.dataloader_config.data_seed,
                non_blocking=accelerator.non_blocking,
                use_stateful_dataloader=accelerator.use_stateful_dataloader,
            )
            loader._is_accelerate_prepared = True
        # The loader is already prepared, so this only registers it.
        return type(accelerator).prepare_data_loader(accelerator, loader)

    def of_leaders(gathered: Tensor) -> Tensor:
        by_rank = gathered.chunk(accelerator.num_processes)
        return torch.cat([by_rank[rank] for rank in leaders]) if len(gathered) else gathered

    def gather_each_group_once(*args: Any, **kwargs: Any) -> Any:
        with swapped(accelerator, "gather", lambda values: recursively_apply(of_leaders, gather(values))):
            return gather_for_metrics(*args, **kwargs)

    if "prepare_data_loader" not in vars(accelerator):
        accelerator.prepare_data_loader = prepare_loader
        trainer.gather_function = accelerator.gather_for_metrics = gather_each_group_once
    return trainer
