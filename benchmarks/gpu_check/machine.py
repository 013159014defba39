"""What the parts run on, and the sizes that suit it. As a program, the report's heading."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
NAME = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
IS_REAL = DEVICE.type == "cuda" and not NAME.startswith("simulated")
HAS_BF16 = DEVICE.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
DTYPE = torch.bfloat16 if HAS_BF16 else torch.float16
SHAPE, LORA_RANK, TILE = ("qwen2.5-7b", 64, 4096) if IS_REAL else ("tiny", 8, 1024)


def _version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


if __name__ == "__main__":
    packages = map(_version, ("torch", "transformers", "peft", "triton", "liger-kernel", "fla-core", "bitsandbytes"))
    print(f"# GPU check: measured on {NAME}" if IS_REAL else f"# Rehearsal on a {NAME}: nothing here ran on a GPU")
    print(f"\nPython {platform.python_version()}, {', '.join(packages)}. The `{SHAPE}` shape with random weights.")
