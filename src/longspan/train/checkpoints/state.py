"""The optimizer's state on disk: one safetensors file, or for a sharded model a PyTorch distributed checkpoint.

Distributed checkpoints are written as safetensors, because their default format has a pickled index. Either form can be
read back on any number and layout of ranks.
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
# Each file is built in memory, so a rank splits its state into up to 16 files, of about this many bytes or more.
_FILE = 2**25


def has_state(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def write_state(folder: Path, tensors: dict[str, Tensor], shard_spec: ShardSpec, writers: Ranks) -> None:
    """Write the optimizer's tensors. If the model is sharded, `writers` is all ranks, and all must call this."""
    if not shard_spec.partitions:
        save_file(tensors, folder / _WHOLE)
        return
    import torch.distributed.checkpoint as dcp

    described = {key: _described(key, tensor.cpu(), shard_spec) for key, tensor in tensors.items()}
    ends = list(itertools.accumulate(x.numel() * x.element_size() // writers.size for x in described.values()))
    size = max([_FILE, *(end // 16 + 1 for end in ends[-1:])])
    files = {key: 1 + end // size for key, end in zip(described, ends, strict=True)}
    # This is `dcp.save`, spelt out so that the ranks' save plans are all-gathered. `dcp.save` gathers and scatters
    # them, for which NCCL opens connections between pairs of ranks. The memory budget has no room for their buffers.
    planner, writer = dcp.DefaultSavePlanner(), dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    planner.set_up_planner(described, writer.storage_meta(), is_coordinator=True)
    writer.set_up_storage_writer(is_coordinator=True)
    plans, _ = planner.create_global_plan(writers.gather(writer.prepare_local_plan(planner.create_local_plan())))
    writer.write_data(planner.finish_plan(writer.prepare_global_plan(plans)[writers.rank]), planner).wait()


def read_state(folder: Path, shard_spec: ShardSpec) -> dict[str, Tensor]:
    """Read this rank's shard of each optimizer tensor into CPU memory."""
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
    with _first_cause(), warnings.catch_warnings(action="ignore"):  # dcp warns about `no_dist`, which is deliberate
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
    except CheckpointException as error:  # a BaseException that wraps each rank's error
        raise next(iter(error.failures.values()))[0] from None
