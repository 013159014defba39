"""Converts an export to GGUF, with llama.cpp's own converter and quantiser."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from longspan.utils.errors import Failed, Refused
from longspan.utils.files import user_path

_CONVERTER, _QUANTISER = "convert_hf_to_gguf.py", "llama-quantize"
_OF_THE_CONVERTER = ("f32", "f16", "bf16", "q8_0")  # the types that need no quantiser


@dataclass(frozen=True)
class LlamaCpp:
    kind: str  # such as q4_k_m
    converter: Path
    quantiser: str | None  # None if the converter writes this type itself

    @classmethod
    def find(cls, kind: str, folder: str | None) -> "LlamaCpp":
        """Find the programs in `folder` or on the PATH, or refuse and say how to get them."""
        own = (
            [user_path(folder).absolute() / x for x in ("", "bin", "build/bin", "build/bin/Release")] if folder else []
        )
        places = [*own, *map(Path, os.get_exec_path())]
        converter = next((x / _CONVERTER for x in own or places if (x / _CONVERTER).is_file()), None)
        if not converter:
            where = f"in {folder}" if folder else "on the PATH"
            raise Refused(
                f"--to_gguf needs llama.cpp's {_CONVERTER}, which is not {where}. "
                "Run `git clone https://github.com/ggml-org/llama.cpp`, and add --llama_cpp_dir llama.cpp."
            )
        if not find_spec("sentencepiece"):
            raise Refused("llama.cpp's converter needs sentencepiece. Run `pip install sentencepiece`.")
        if kind in _OF_THE_CONVERTER:
            return cls(kind, converter, None)
        if not (quantiser := shutil.which(_QUANTISER, path=os.pathsep.join(map(str, places)))):
            raise Refused(
                f"--to_gguf {kind} needs llama.cpp's {_QUANTISER}, which is not built in --llama_cpp_dir and not on "
                "the PATH. Run `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`. "
                "Or use --to_gguf q8_0, which needs only the converter."
            )
        return cls(kind, converter, quantiser)

    @property
    def file_name(self) -> str:
        return f"model-{self.kind}.gguf"

    def convert(self, folder: Path, model_name: str) -> None:
        """Write `file_name` into the model's `folder`."""
        result = folder / self.file_name
        first = folder / "unquantised.gguf" if self.quantiser else result
        flags = ["--outfile", first, "--outtype", "auto" if self.quantiser else self.kind, f"--model-name={model_name}"]
        _run(_CONVERTER, sys.executable, self.converter, folder, *flags)
        if self.quantiser:
            _run(_QUANTISER, self.quantiser, first, result, self.kind)
            first.unlink()
        if not result.is_file():
            raise Failed(f"llama.cpp wrote no {self.file_name}. Check --llama_cpp_dir.")


def _run(name: str, *command: object) -> None:
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).splitlines()[-1:] or [f"exit status {done.returncode}"]
        raise Failed(
            f"llama.cpp's {name} failed, so no export is kept: {said[0].rstrip('.')}. "
            "If llama.cpp does not know this model or its tokenizer, update it, or leave out --to_gguf."
        )
