"""Liger by default. On a GPU the `device` tests of every family run with it too."""

from unittest import mock

import pytest
import torch

from longspan import Refused
from longspan.engine.fused import liger, liger_check
from tests.families import family_model
from tests.helpers import Shapes, assert_match, random_ids, reference, step, tiled, tiny_model

pytestmark = pytest.mark.simulated


def kernels_used(card, model, **settings):
    ids = random_ids(23, device=model.device)
    prepared = tiled(model, 9, **settings)
    prepared(ids[None], labels=ids[None])  # the start-up check calls them too
    card.calls.clear()
    assert_match(step(prepared, input_ids=ids[None], labels=ids[None]), reference(model, [(ids, ids)]))
    return {name for name in ("norm", "rope", "swiglu", "cross_entropy") if any(name in x for x in card.calls)}


def test_all_four_run_unless_they_are_switched_off_or_missing(card):
    model = family_model("qwen3", True, "cuda:1")  # which is not the current device
    assert kernels_used(card, model) == {"norm", "rope", "swiglu", "cross_entropy"}
    assert not kernels_used(card, model, use_liger_kernel=False)
    with mock.patch.object(liger_check, "is_installed", lambda _: False):
        assert not kernels_used(card, model)


def test_nothing_is_overwritten_that_a_hook_or_an_untested_family_may_hold(card):
    model = tiny_model("llama", device="cuda")
    for layer in model.model.layers:
        for linear in (layer.self_attn.q_proj, layer.mlp.gate_proj):
            linear.register_forward_hook(lambda _, __, out: out.tanh())  # whose gradient reads its result
    assert kernels_used(card, model) == {"norm", "cross_entropy"}
    assert "rope" not in kernels_used(card, tiny_model("smollm3", device="cuda"))


@pytest.mark.parametrize(
    "name",
    ["_rms_norm_backward_kernel", "_block_rms_norm_backward_kernel", "_swiglu_forward_kernel", "_triton_rope", "loss"],
)
@pytest.mark.parametrize("fault", ["wrong", "crash"])
def test_a_faulty_kernel_is_noticed_at_the_start(card, monkeypatch, name, fault):
    from tests.simulated_gpu.liger import KERNELS

    name = "liger_cross_entropy_kernel" if name == "loss" else name
    kernel = KERNELS[name]

    def faulty(given):
        if fault == "crash":
            raise RuntimeError("Failed to find C compiler")
        kernel(given)
        next(getattr(given, x) for x in ("dX_ptr", "c_ptr", "k_ptr", "X_ptr") if hasattr(given, x)).mul_(1.05)

    monkeypatch.setitem(KERNELS, name, faulty)
    model = tiny_model(device="cuda")
    with pytest.warns(UserWarning, match="so its kernels are not used"):
        assert not kernels_used(card, model)
    with pytest.raises(Refused, match="differs from plain PyTorch" if fault == "wrong" else "C compiler"):
        kernels_used(card, model.bfloat16(), use_liger_kernel=True)


def test_the_logits_are_never_copied():
    model, ids = tiled(tiny_model(device="cuda").bfloat16(), 20), random_ids(1, 21, device="cuda")
    model(ids, labels=ids)
    with Shapes() as shapes:
        model(ids, labels=ids).loss.backward()
    assert shapes.seen.count(torch.Size([20, 97])) == 1


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "gemma2", "gemma3_text", "gemma4_text", "qwen4_text"])
@pytest.mark.filterwarnings("ignore:A soft-cap")
def test_norms_like_gemmas_are_ligers_too(card, family):
    assert "norm" in kernels_used(card, family_model(family, device="cuda"))


@pytest.mark.parametrize("family, changes", [("qwen3_5_text", {}), ("qwen4_text", {"output_gate_type": "sigmoid"})])
def test_linear_attentions_gated_norm_is_ligers_and_leaves_the_gate_alone(card, family, changes):
    model = family_model(family, device="cuda", **changes)
    for mixer in (layer.linear_attn for layer in model.model.layers if hasattr(layer, "linear_attn")):
        mixer.in_proj_z.register_forward_hook(lambda _, __, out: out.tanh())  # whose gradient reads its result
    with mock.patch.object(liger, "gated_norm", wraps=liger.gated_norm) as gated:
        kernels_used(card, model)
    assert {call.args[0].activation for call in gated.mock_calls} == {changes.get("output_gate_type", "silu")}
