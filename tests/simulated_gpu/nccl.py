"""NCCL, with gloo doing the work. A collective on host tensors is an error, and a group's first one takes memory."""

import os
import time
import warnings
from functools import partial

from tests.simulated_gpu.card import card, on_host, torch

dist, pytree = torch.distributed, torch.utils._pytree
kernels = torch.library.Library("c10d", "IMPL")
_connected = set()
_PAIRWISE = "alltoall", "gather", "scatter", "send", "recv"


def refuse(*_):
    raise RuntimeError("No backend type associated with device type cpu")


def collective(op, *args):
    places = {(x.data_ptr(), x.shape): x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)}
    if not all(x.is_cuda for x in places.values()):
        refuse()
    _connect(dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject))), op)
    start, cpu = time.perf_counter(), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    result = op.redispatch(cpu, *pytree.tree_map_only(torch.Tensor, on_host, args))
    card.milliseconds += 1000 * (time.perf_counter() - start)
    return pytree.tree_map_only(torch.Tensor, lambda x: places[x.data_ptr(), x.shape], result)


def _connect(group, op):
    """NCCL allocates a group's buffers when they are first used: one set for its rings, and one between pairs."""
    key = group.group_name, op.name().removeprefix("c10d::").startswith(_PAIRWISE)
    if key not in _connected and group.size() > 1:
        _connected.add(key)
        card.memory -= int(os.environ.get("SIMULATED_NCCL_BYTES", 0))


def _take_over_collectives():
    warnings.filterwarnings("ignore", "Warning only once for all operators")
    dist.distributed_c10d._get_object_coll_device = lambda _=None: "cuda"
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space != "c10d" or name in ("barrier", "check_for_nan"):
            continue
        if torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
            kernels.impl(name, partial(collective, getattr(torch.ops.c10d, name).default), "CUDA", allow_override=True)
            kernels.impl(name, refuse, "AutogradCPU", allow_override=True)


def install():
    start = dist.init_process_group

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        if backend == "nccl":
            backend = "cpu:gloo,cuda:gloo"
            _take_over_collectives()
        return start(backend, *args, **kwargs)

    dist.init_process_group = init_process_group
