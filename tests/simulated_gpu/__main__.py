"""Run a command, and all that it starts, on the simulated GPU. With no command, only compile it."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tests.simulated_gpu import LIBRARY_VARIABLE

HERE = Path(__file__).parent


def obstacle():
    if sys.platform != "linux" or not shutil.which("g++"):
        return "it needs Linux and g++"
    if (Path(find_spec("torch").origin).parent / "lib/libtorch_cuda.so").exists():
        return "it needs a CPU build of PyTorch, and this one has CUDA"
    return None


def compiled():
    torch, source = Path(find_spec("torch").origin).parent, HERE / "device.cpp"
    digest = hashlib.sha256(source.read_bytes() + f"{torch} {version('torch')}".encode()).hexdigest()
    library = HERE.parents[1] / f"build/simulated-gpu-{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{torch}/include"]
        linked = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run(["g++", *flags, source, "-o", partial, *linked], check=True)
        partial.replace(library)
    return library


def main(command):
    if reason := obstacle():
        print(f"Notice: nothing ran on the simulated GPU, because {reason}.", file=sys.stderr)
        return
    paths = [str(HERE / "startup"), str(HERE.parents[1]), os.environ.get("PYTHONPATH")]
    variables = {
        LIBRARY_VARIABLE: str(compiled()),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "TORCH_COMPILE_DISABLE": "1",
    }
    if command:
        os.execvpe(command[0], command, os.environ | variables)


main(sys.argv[1:])
