"""A machine with an NVIDIA card never trains on its CPU by accident."""

import os

import pytest
import torch

import longspan
from longspan import Refused
from longspan.commands.cli import main
from longspan.models import driver
from longspan.models.placement import choose_placement

ANSWERS = "echo 'NVIDIA GeForce RTX 4090, 535.183.01'"
MISMATCH = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A function that fakes a machine on which PyTorch sees no GPU."""

    def make(smi=None, cuda="13.0", vendor="0x10de", visible=None):
        (slot := tmp_path / "pci/0000:01:00.0").mkdir(parents=True)
        (slot / "vendor").write_text(f"{vendor}\n")
        (slot / "class").write_text("0x030200\n")
        if smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(driver, "_PCI", slot.parent)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            del os.environ["CUDA_VISIBLE_DEVICES"]

    return make


@pytest.mark.parametrize(
    ("described", "cause"),
    [
        ({"smi": ANSWERS}, r"RTX 4090.* CUDA 13\.0, which needs driver 580 or newer, and the driver is 535\.183"),
        ({"smi": ANSWERS, "cuda": None}, "is built without CUDA. Install a CUDA build"),
        ({"smi": ANSWERS, "cuda": "12.8", "visible": "7"}, "CUDA_VISIBLE_DEVICES is '7': unset it"),
        # WSL2 shows no NVIDIA PCI device.
        ({"smi": ANSWERS, "cuda": "12.8", "vendor": "0x1414"}, "does not start on driver 535"),
        ({"smi": MISMATCH}, "Driver/library version mismatch. Reboot"),
        ({}, "driver was not found.*--gpus all"),
    ],
)
def test_a_card_that_pytorch_cannot_use_is_refused_with_the_cause(machine, options, described, cause):
    machine(**described)
    with pytest.raises(Refused, match=f"{cause}.*To run on the CPU, put CUDA_VISIBLE_DEVICES= before"):
        longspan.sft(**options)
    assert not options["output_dir"].exists()


@pytest.mark.parametrize(
    "described",
    [{"smi": ANSWERS, "visible": ""}, {"visible": "-1"}, {"vendor": "0x8086"}, {"smi": MISMATCH, "vendor": "0x8086"}],
)
def test_the_cpu_is_used_where_there_is_no_card_or_it_was_hidden(machine, described):
    machine(**described)
    assert choose_placement("auto").device.type == "cpu"


def test_a_plan_for_a_named_device_needs_no_working_card(machine, model_folder):
    machine(ANSWERS)
    assert main(["plan", "--model", str(model_folder)]) == 2
    assert [choose_placement("auto", device_type=x).device.type for x in ("cpu", "cuda")] == ["cpu", "cuda"]


@pytest.mark.simulated
def test_a_card_that_this_build_has_no_kernels_for_is_refused(card, monkeypatch):
    def no_image(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    driver.check_card_computes.cache_clear()
    monkeypatch.setattr(torch, "ones", no_image)
    with pytest.raises(Refused, match=r"cannot compute on the simulated h100 \(sm_90\).*no kernel image"):
        choose_placement("auto")
