"""The store's disk tier. It uses one unnamed temporary file, which the system deletes even if the process is killed."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from longspan.engine.offload.copy_stream import Copier, Wait
from longspan.engine.offload.tiers import Tier
from longspan.utils.devices import GIB
from longspan.utils.errors import Failed, first_line
from longspan.utils.files import check_writable, nearest_existing, user_path

_STAGE = 2**26  # bytes in the CPU buffer through which data moves between a GPU and the file
_REMEDY = "Free some space, name a larger disk as --offload_dir, or lower --max_length."

Copy = Callable[[Tensor, Tensor], object]


def offload_folder(named: str | os.PathLike[str] | None) -> Path:
    """Return the folder to offload to, which need not exist yet.

    The default is the system's temporary folder, or /var/tmp if the temporary folder is in RAM (tmpfs).
    """
    if named is None:
        usual, other = Path(tempfile.gettempdir()), Path("/var/tmp")
        return other if is_in_memory(usual) and os.access(other, os.W_OK) else usual
    folder = user_path(named).absolute()
    check_writable(folder, "offload", "offload_dir")
    return folder


def is_in_memory(folder: Path) -> bool:
    place = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda x: len(x.mountpoint)).fstype in ("tmpfs", "ramfs")


def free_space(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def check_space(folder: Path, size: float) -> None:
    if size > (free := free_space(folder)):
        raise Failed(
            f"Offloading needs {size / GIB:.2f} GiB in {folder}, but only {free / GIB:.2f} GiB is free. {_REMEDY}",
        )


class DiskTier(Tier[range]):
    """Keeps tensors at offsets in a file. One thread does all reads and writes, and the store limits its queue."""

    def __init__(self, folder: Path, copier: Copier) -> None:
        super().__init__(math.inf)
        self._folder, self._copier, self._end = folder, copier, 0
        self._fault: OSError | None = None
        self._stage = copier.host_buffer(_STAGE) if copier.has_host else None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, prefix="longspan-", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._failed(error) from error
        self._thread = ThreadPoolExecutor(1, "longspan-disk")

    def write(self, place: list[range], data: Tensor) -> Wait:
        return self._submit(self._write, place, data)

    def read(self, place: list[range], data: Tensor) -> Wait:
        return self._submit(self._read, place, data)

    def close(self) -> None:
        super().close()
        with suppress(RuntimeError):  # the garbage collector may call this on the disk thread, which cannot join itself
            self._thread.shutdown(cancel_futures=True)
        self._file.close()

    def _grow(self, size: int) -> range:
        self._end += size
        return range(self._end - size, self._end)

    def _submit(self, move: Callable[[Tensor, Copy], None], place: list[range], data: Tensor) -> Wait:
        copy = self._copier.for_thread()

        def work() -> None:
            try:
                if self._fault is None:  # after a failed write, a read could return the wrong bytes
                    with torch.inference_mode():
                        for piece, own in zip(place, data.split(list(map(len, place))), strict=True):
                            self._file.seek(piece.start)
                            for part in [own] if self._stage is None else own.split(len(self._stage)):
                                move(part, copy)
            except OSError as error:
                self._fault = error.with_traceback(None)

        def wait() -> None:
            future.result()
            if self._fault:
                raise self._failed(self._fault) from self._fault

        future = self._thread.submit(work)
        return wait

    def _write(self, part: Tensor, copy: Copy) -> None:
        if self._stage is not None:
            copy(staged := self._stage[: len(part)], part)
            part = staged
        rest = part.numpy().data
        while rest:
            rest = rest[self._file.write(rest) :]

    def _read(self, part: Tensor, copy: Copy) -> None:
        staged = part if self._stage is None else self._stage[: len(part)]
        rest = staged.numpy().data
        while rest:
            if not (count := self._file.readinto(rest)):
                raise OSError("the file is shorter than what was written to it")
            rest = rest[count:]
        if staged is not part:
            copy(part, staged)

    def _failed(self, error: OSError) -> Failed:
        return Failed(f"Cannot offload to {self._folder}: {error.strerror or first_line(error)}. {_REMEDY}")
