"""Detects an NVIDIA card that PyTorch cannot use. A run would otherwise use the CPU, and be about 100 times slower."""

import functools
import os
import re
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from longspan.utils.devices import is_out_of_memory
from longspan.utils.errors import Refused, first_line

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_PCI = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY = "0x10de", "0x03"  # NVIDIA's PCI vendor id, and the PCI class of display controllers
_LEAST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_INSTALL = "https://pytorch.org/get-started/locally"
_ON_CPU = f"To run on the CPU, put {_VISIBLE}= before the command."


class Found(NamedTuple):
    card: str
    driver: str | None = None  # the driver's version, if nvidia-smi gives it
    fault: str | None = None  # nvidia-smi's error, if it fails


def refuse_unusable_card() -> None:
    """Refuse to fall back to the CPU on a machine with an NVIDIA card, unless CUDA_VISIBLE_DEVICES hides all cards."""
    if os.environ.get(_VISIBLE, "0").strip() in ("", "-1") or not (found := _find_card()):
        return
    raise Refused(f"This machine has {found.card}, but PyTorch cannot use it. {_cause(found)} {_ON_CPU}")


@functools.cache
def check_card_computes(device: torch.device) -> None:
    """Run one small kernel. PyTorch lists a card that is too old or too new for its build, and fails only in use."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise Refused(f"{device} is full before any weight has loaded. See nvidia-smi for what uses it.") from error
        card = torch.cuda.get_device_properties(device)
        raise Refused(
            f"PyTorch {torch.__version__} cannot compute on the {card.name} (sm_{card.major}{card.minor}): "
            f"{first_line(error)}. Install a build for this card: {_INSTALL}. {_ON_CPU}"
        ) from error


def _find_card() -> Found | None:
    """Look for a card with nvidia-smi, and then on the PCI bus.

    Both are needed: a container may have nvidia-smi but no card, and a machine may have a card but no driver.
    """
    fault = None
    with suppress(OSError, subprocess.TimeoutExpired):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        said = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=30, check=False)
        if not said.returncode and (first := re.match(r"(.+), ([\d.]+)$", said.stdout, re.MULTILINE)):
            return Found(f"a GPU ({first[1]})", driver=first[2])
        fault = (said.stdout + said.stderr).strip().partition("\n")[0]
    for device in _PCI.glob("*"):
        with suppress(OSError):
            if (device / "vendor").read_text().startswith(_NVIDIA) and (device / "class").read_text()[:4] == _DISPLAY:
                return Found("an NVIDIA GPU", fault=fault)
    return None


def _cause(found: Found) -> str:
    """Say why PyTorch cannot use the card, and what to do about it."""
    if found.fault:
        return (
            f"nvidia-smi says: {found.fault.rstrip('.')}. Reboot if the driver was updated, or install it anew. "
            "In a container or a cluster's job, ask for a GPU when you start it."
        )
    if not found.driver:
        return "Its driver was not found. Install NVIDIA's driver, or start the container with `--gpus all`."
    if not torch.version.cuda:
        return f"PyTorch {torch.__version__} is built without CUDA. Install a CUDA build: {_INSTALL}."
    least = _LEAST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    if int(found.driver.partition(".")[0]) < least:
        return (
            f"PyTorch is built for CUDA {torch.version.cuda}, which needs driver {least} or newer, and the driver is "
            f"{found.driver}. Update the driver, or install a PyTorch for an older CUDA: {_INSTALL}."
        )
    said = f"CUDA {torch.version.cuda} does not start on driver {found.driver}{_start_error()}."
    if _VISIBLE in os.environ:
        return f"{said} {_VISIBLE} is {os.environ[_VISIBLE]!r}: unset it, or use the numbers of `nvidia-smi -L`."
    return f"{said} Reboot. On a machine with NVSwitch, also see that nvidia-fabricmanager runs."


def _start_error() -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return f" ({first_line(error)})"
    return ""
