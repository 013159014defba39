"""Real ranks for tests: processes forked from a server that has done the slow imports once."""

import faulthandler
import gc
import multiprocessing
import os
import socket
import traceback
from contextlib import contextmanager
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_PRELOADED = ["pytest", "longspan.train.job", "torch.distributed.checkpoint"]
_PRELOADED += [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2")]
if not torch.cuda.device_count():  # on a GPU it would start CUDA before the fork
    _PRELOADED.append("peft.tuners.lora.bnb")
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(_PRELOADED)


def free_port():
    """One that a server can take, and that the system gives to nobody else: a connection is left to linger on it."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def has_gpus(count):
    return torch.cuda.device_count() >= count


def in_group(size, function, *args):
    """`function(device, *args)` on `size` ranks with a default process group, on GPUs where there are enough."""
    return on_ranks(size, _with_group, function, args)


def on_ranks(size, function, *args):
    """Each rank's result of `function(*args)`. The first error is raised here."""
    with started(size, function, *args) as (_, pipes):
        results = {}
        while len(results) < size:
            ready = wait([pipe for pipe in pipes if pipe not in results], timeout=600)
            assert ready, "the ranks hang"
            error, results[ready[0]] = ready[0].recv()
            assert not error, f"rank {pipes.index(ready[0])}:\n{error}"
        return [results[pipe] for pipe in pipes]


@contextmanager
def started(size, function, *args):
    """The processes, in the environment that torchrun gives, and a pipe from each for (error, result)."""
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if not has_gpus(size):
        shared["CUDA_VISIBLE_DEVICES"] = ""
    processes, pipes = [], []
    try:
        for rank in range(size):
            pipe, theirs = _FORKS.Pipe(duplex=False)
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank}
            processes.append(_FORKS.Process(target=_main, args=(variables, theirs, function, args)))
            processes[-1].start()
            theirs.close()
            pipes.append(pipe)
        yield processes, pipes
    finally:
        for process in processes:
            process.kill()
            process.join()
        del store


def _main(variables, pipe, function, args):
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    gc.freeze()  # a collection would copy the pages that it shares with the server, and pass for a stall
    faulthandler.enable()
    try:
        pipe.send((None, function(*args)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def _with_group(function, args):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    result = function(device, *args)
    dist.barrier()
    return result
