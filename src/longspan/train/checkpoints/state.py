"""The optimizer's tensors on disk: one safetensors file, or one share for each rank as a distributed checkpoint.

PyTorch's distributed checkpoints are written in their safetensors form, because the default one has a pickled index.
Either form is read on any layout.
"""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from longspan.parallel.ranks import Ranks
from longspan.parallel.shard_spec import ShardSpec
from longspan.train.optim.optimizer import WEIGHT_SHAPED
from longspan.utils.errors import Refused

_WHOLE = "optimizer.safetensors"
_FILE = 2**25  # the least bytes in each of a rank's files. They are built in memory, so a rank has up to 16


def has_state(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def write_state(folder: Path, tensors: dict[str, Tensor], shard_spec: ShardSpec, writers: Ranks) -> None:
    """If the model is divided, all ranks are `writers` and call it."""
    if not shard_spec.partitions:
        save_file(tensors, folder / _WHOLE)
        return
    import torch.distributed.checkpoint as dcp

    described = {key: _described(key, tensor.cpu(), shard_spec) for key, tensor in tensors.items()}
    ends = list(itertools.accumulate(x.numel() * x.element_size() // writers.size for x in described.values()))
    size = max([_FILE, *(end // 16 + 1 for end in ends[-1:])])
    files = {key: 1 + end // size for key, end in zip(described, ends, strict=True)}
    # These are the steps of `dcp.save`, which would gather the plans on rank 0 and scatter them again. For that NCCL
    # opens connections between pairs of ranks, whose buffers the plan has no room for. All-gathering needs none.
    planner, writer = dcp.DefaultSavePlanner(), dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    planner.set_up_planner(described, writer.storage_meta(), is_coordinator=True)
    writer.set_up_storage_writer(is_coordinator=True)
    plans, _ = planner.create_global_plan(writers.gather(writer.prepare_local_plan(planner.create_local_plan())))
    writer.write_data(planner.finish_plan(writer.prepare_global_plan(plans)[writers.rank]), planner).wait()


def read_state(folder: Path, shard_spec: ShardSpec) -> dict[str, Tensor]:
    """This rank's part of each tensor, on the host."""
    if not shard_spec.partitions and (folder / _WHOLE).exists():
        return load_file(folder / _WHOLE)
    import torch.distributed.checkpoint as dcp

    reader, parts = dcp.HuggingFaceStorageReader(str(folder)), {}
    for key, saved in reader.read_metadata().state_dict_metadata.items():
        assert isinstance(saved, dcp.TensorStorageMetadata)
        kind, _, name = key.partition("/")
        shape = list(saved.size)
        if shard_spec.partitions and kind in WEIGHT_SHAPED:
            if name not in shard_spec.partitions or shard_spec.partitions[name].shape != saved.size:
                raise Refused(
                    f"The checkpoint's {name} does not fit this model. Resume with the model it was trained on."
                )
            shape = [each.stop - each.start for each in shard_spec.box(name)]
        parts[key] = torch.empty(shape, dtype=saved.properties.dtype, device="cpu")
    with _first_cause(), warnings.catch_warnings(action="ignore"):  # that it reads without collectives, as asked
        dcp.load({key: _described(key, x, shard_spec) for key, x in parts.items()}, storage_reader=reader, no_dist=True)
    return parts


def _described(key: str, part: Tensor, shard_spec: ShardSpec) -> Tensor:
    kind, _, name = key.partition("/")
    return shard_spec.described(name, part) if shard_spec.partitions and kind in WEIGHT_SHAPED else part


@contextmanager
def _first_cause() -> Iterator[None]:
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as error:  # which is no Exception, and wraps each rank's
        raise next(iter(error.failures.values()))[0] from None
