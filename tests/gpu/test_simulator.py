"""The rules of CUDA that the other tests rely on the simulated GPU to keep."""

import pytest
import torch

pytestmark = pytest.mark.simulated


def test_tensors_of_two_devices_do_not_mix():
    x = torch.ones(3, device="cuda")
    assert (x * torch.tensor(2.0))[torch.tensor([0])].item() == 2
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            torch.cat([x, torch.ones(3, device=other)])


def test_memory_begins_as_nan_and_runs_out(card):
    assert torch.empty(5, device="cuda").isnan().all()
    card.limit(torch.cuda.memory_allocated() + 1000)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(251, device="cuda")


def test_the_device_has_its_own_random_numbers():
    host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.nn.functional.dropout(torch.randn(50, device="cuda"))
    assert torch.equal(host, torch.get_rng_state())
    torch.cuda.set_rng_state(device)
    assert torch.equal(first, torch.nn.functional.dropout(torch.randn(50, device="cuda")))


def test_each_wait_is_counted(card):
    x, before = torch.ones(3).to("cuda", non_blocking=True) + 1, card.waits
    for wait in (x.cpu, x.sum().item, x.nonzero, lambda: torch.tensor([1], device="cuda"), lambda: x[x > 0]):
        wait()
        assert card.waits > before
        before = card.waits


def test_a_conjugate_view_is_read_as_one():
    assert torch.tensor([1j], device="cuda").conj().resolve_conj().item() == -1j
