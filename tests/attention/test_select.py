import time
from unittest import mock

import pytest
import torch

from longspan import Refused
from longspan.attention.check import Heads
from longspan.attention.cpu import CpuKernel
from longspan.attention.select import choose_kernel, fastest_correct, first_correct

HEADS = Heads(torch.device("cpu"), torch.float32, 4, 2, 16)


class WrongForward(CpuKernel):
    name = "faulty"

    def forward(self, q, k, v, causal, scale):
        return super().forward(q, k, v, causal, q.shape[-1] ** -0.5)


class WrongBackward(CpuKernel):
    name = "faulty"

    def backward(self, grad, q, k, v, out, lse, causal, scale):
        return super().backward(grad, q, k, v, *self.forward(q, k, v, causal, scale), causal, scale)


class NotFinite(CpuKernel):
    name = "faulty"

    def backward(self, *args):
        dq, dk, dv = super().backward(*args)
        return dq, dk, dv * torch.nan


class Crashes(CpuKernel):
    name = "faulty"

    def forward(self, *args):
        raise RuntimeError("no kernel image")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("faulty", [WrongForward, WrongBackward, NotFinite, Crashes])
def test_a_faulty_kernel_is_passed_over_with_a_warning(faulty, dtype):
    with pytest.warns(UserWarning, match="faulty attention kernel"):
        assert first_correct([faulty(), CpuKernel()], HEADS._replace(dtype=dtype)).kernel.name == "cpu-flash"


def test_plain_maths_is_the_last_resort_and_says_so():
    with pytest.warns(UserWarning) as caught:
        assert first_correct([Crashes()], HEADS).kernel.name == "plain"
    assert "slow" in str(caught[-1].message)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(28, 4, 128), (9, 3, 64), (4, 4, 8)])
def test_auto_finds_a_fused_kernel_without_using_the_global_generator(device, dtype, shape):
    state = torch.get_rng_state()
    assert choose_kernel("auto", Heads(device, dtype, *shape)).kernel.name != "plain"
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("attn_impl", ["flash_attention_2", "cudnn", "flash_attention_4"])
def test_a_kernel_that_cannot_run_here_is_refused(attn_impl):
    with pytest.raises(Refused, match=f"{attn_impl}.*auto"):
        choose_kernel(attn_impl, HEADS)


@pytest.mark.parametrize(
    ("attn_impl", "line"), [("flash_attention_3", "hopper"), ("flash_attention_4", "flash-attn-4")]
)
def test_a_missing_package_is_named_with_its_install_line(attn_impl, line):
    missing = mock.patch("longspan.attention.select.find_spec", return_value=None)
    with missing, pytest.raises(Refused, match=f"pip install.*{line}"):
        choose_kernel(attn_impl, HEADS)


def test_auto_takes_the_fastest_that_is_right():
    class Slow(CpuKernel):
        name = "slow"

        def forward(self, q, *args):
            clock[0] += 1
            return super().forward(q, *args)

    clock, short = [0.0], mock.patch("longspan.attention.select._TIMED_TOKENS", 32)
    with short, mock.patch.object(time, "perf_counter", lambda: clock[0]), pytest.warns(UserWarning, match="faulty"):
        kernel, reason = fastest_correct([Slow(), WrongForward(), CpuKernel()], HEADS)
    assert kernel.name == "cpu-flash" and "the fastest of slow" in reason


@pytest.mark.parametrize("fault", ["differs", "failed"])
def test_a_kernel_that_goes_wrong_only_on_the_timed_tile_is_passed_over(fault):
    class WrongWhenLarge(CpuKernel):
        name = "faulty"

        def forward(self, q, *args):
            out, lse = super().forward(q, *args)
            assert len(q) != 200 or fault == "differs"
            return out * (1.05 if len(q) == 200 else 1), lse

    with mock.patch("longspan.attention.select._TIMED_TOKENS", 200), pytest.warns(UserWarning, match=f"{fault}.*200"):
        assert fastest_correct([WrongWhenLarge(), CpuKernel()], HEADS).kernel.name == "cpu-flash"
