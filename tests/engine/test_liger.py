"""Liger's kernels inside tiles: on a GPU, or under Triton's interpreter, which is chosen before Triton is imported."""

import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from longspan import Refused
from longspan.engine.fused import liger
from longspan.engine.fused.liger_check import choose_liger
from tests.families import family_model
from tests.helpers import assert_match, batch_of, random_ids, reference, step, tiled
from tests.simulated_gpu import is_simulated

pytestmark = pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")
ALL = {"rms_norm", "swiglu", "rope", "cross_entropy"}


class Number(float):
    def to(self, _):
        return float(self)


def compare(device, cases, **settings):
    if device.type == "cpu":  # the interpreter lacks libdevice, from which the norm kernel takes one function
        import triton.language as tl

        liger._op("rms_norm").rsqrt = lambda x: tl.rsqrt(x)
        # The interpreter also passes a Python number where a compiled kernel gets a tensor.
        liger._op("swiglu").float = Number
    for family, lora, kernels in cases:
        model, used, load = family_model(family, lora, device), Counter(), liger._op
        rows = [(ids := random_ids(length, seed=length, device=device), ids) for length in (7, 3)]
        # Run the self-check first, because it calls all four kernels.
        choose_liger(True, model.config, device, model.dtype)
        with mock.patch.object(liger, "_op", lambda name, used=used, load=load: used.update([name]) or load(name)):
            found = step(tiled(model, use_liger_kernel=True, **settings), **batch_of(rows, "packed"))
        assert_match(found, reference(model, rows))
        assert used.keys() == kernels, family


def main():
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    # Gemma has another activation. Cohere has other norms and another RoPE layout. Qwen3.5 rotates half of each head.
    others = [("gemma3_text", True, ALL - {"swiglu"}), ("cohere", False, {"swiglu", "cross_entropy"})]
    others += [("qwen3_5_text", False, ALL - {"rope"})]
    compare(device, [("qwen3", False, ALL), *others], tile_size=6)
    compare(device, [("llama", True, ALL)], tile_size=16)


@pytest.mark.skipif(is_simulated(), reason="the simulated GPU has stand-ins for the kernels")
@pytest.mark.slow
@pytest.mark.exhaustive
def test_gradients_match_with_the_kernels_own_code():
    variables = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    command = [sys.executable, "-c", f"from {__name__} import main; main()"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


def test_it_says_when_it_cannot_work(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(Refused, match="need a GPU"):
        tiled(family_model("llama"), 4, use_liger_kernel=True)
    with mock.patch.object(liger, "find_spec", return_value=None), pytest.raises(Refused, match="pip install liger"):
        tiled(family_model("llama"), 4, use_liger_kernel=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there it is launched")
@pytest.mark.filterwarnings("ignore:TRITON_")
def test_the_loss_kernel_compiles_for_an_h100_with_our_arguments(monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    card, run, compiled = mock.Mock(), JITFunction.run, []
    card.get_current_target.return_value, card.get_current_device.return_value = GPUTarget("cuda", 90, 32), 0
    monkeypatch.setattr(driver, "_active", card)
    monkeypatch.setattr(
        JITFunction, "run", lambda *args, **named: compiled.append(run(*args, **named | {"warmup": True}))
    )
    for weight in (torch.ones(()), None):
        liger.weighted_cross_entropy(torch.zeros(3, 1000, dtype=torch.bfloat16), torch.arange(3), weight)
    assert len({kernel.asm["cubin"] for kernel in compiled}) == 2
