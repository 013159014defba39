"""Linear attention in tiles: plain PyTorch, and flash-linear-attention (FLA) on a GPU or Triton's interpreter."""

import os
import subprocess
import sys
import warnings
from collections import Counter
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from longspan.engine.fused import fla, fla_check
from longspan.engine.hf import delta_rule
from longspan.engine.hf.structure import layers_of
from tests.engine.test_shared_prefix import every_fork, tokens_embedded
from tests.families import FEATURES, bare_model, family_model
from tests.helpers import assert_match, batch_of, random_ids, reference, step, tiled
from tests.simulated_gpu import is_simulated

ONE_MIXER = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
ONE_MIXER |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
ONE_MIXER |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}  # the smallest size that Triton's matmul takes


def in_any_dtype():
    """Allow FLA in fp32. It is normally off there, but only fp32 gradients can be compared closely."""
    return mock.patch.object(fla_check, "_obstacle", lambda *_: None)


def forked_rows(device, trunk=20):
    """Two rows that share their first `trunk` tokens."""
    first = random_ids(trunk + 9, device=device)
    second = torch.cat([first[:trunk], random_ids(5, seed=1, device=device)])
    return [(first, first), (second, second)]


@pytest.mark.parametrize("family", [x for x in FEATURES if "linear_num_key_heads" in FEATURES[x][0]])
def test_the_rule_of_every_tested_family_is_found(family):
    """If the engine missed a family's delta rule, transformers would run FLA on it without the engine's check."""
    with torch.device("meta"):
        found = [each for layer in layers_of(bare_model(family)) for each in delta_rule.rule_mixers(layer)]
    assert {delta_rule.heads_of(mixer) for mixer, _ in found} == {(2, 4, 8, 4)}
    assert all(x.__code__.co_filename.endswith(f"{x.__module__.split('.')[-1]}.py") for x in found[0][1].plain)


def test_the_plain_rule_gives_the_stock_gradients_in_pieces(monkeypatch):
    monkeypatch.setattr(delta_rule, "piece_size", lambda _: 5)
    model, ids = family_model("qwen3_5_text"), random_ids(31)
    assert_match(step(tiled(model, 13), input_ids=ids[None], labels=ids[None]), reference(model, [(ids, ids)]))


class Counting(int):
    def to(self, _):
        return int(self)


def suit_the_interpreter():
    """Work around Triton's interpreter: it cannot autotune, and its loop counters are ints where FLA needs tensors."""
    from triton.runtime.autotuner import Autotuner

    def untimed(tuner, *args, **named):
        return tuner.fn.run(*args, **named, **tuner.configs[0].all_kwargs())

    import fla.ops.gated_delta_rule  # noqa: F401

    for kind in (Autotuner, *Autotuner.__subclasses__()):
        kind.run = untimed
    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops.", "fla.modules.")):
            module.range = lambda *limits: [Counting(x) for x in range(*limits)]


def main():
    import tests.conftest  # noqa: F401  (so that the stock model keeps its plain rule)

    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        suit_the_interpreter()
    model, calls, call = family_model("qwen3_5_text", device=device, **ONE_MIXER), Counter(), fla._call

    def counted(path, q, *others, **named):
        calls[q.shape[1], named["initial_state"] is not None] += 1
        return call(path, q, *others, **named)

    with in_any_dtype(), every_fork():
        assert fla_check.choose_fla(model, device, torch.float32).is_on
        with mock.patch.object(fla, "_call", counted):
            row = [(ids := random_ids(150, device=device), ids)]
            assert_match(step(tiled(model, 66), **batch_of(row, "packed")), reference(model, row))
            assert calls.keys() == {(66, False), (66, True), (18, True)}
            batch = batch_of(rows := forked_rows(device), "right")
            assert_match(step(tiled(model, 16), **batch), reference(model, rows))
            assert tokens_embedded(tiled(model, 16), batch) == 20 + 9 + 5
            assert calls[5, True] or calls[3, True]  # the second branch, from the state at the fork

        from fla.ops.gated_delta_rule import chunk

        backward = chunk.chunk_gated_delta_rule_bwd
        fla_check._find_fault.cache_clear()
        forgetful = mock.patch.object(chunk, backward.__name__, lambda **named: backward(**named | {"dht": None}))
        with forgetful, warnings.catch_warnings(record=True) as warned:  # this FLA drops the gradient from later tiles
            assert_match(step(tiled(model, 66), **batch_of(row, "packed")), reference(model, row))
        assert any("chunked kernel differs from plain PyTorch" in str(x.message) for x in warned)


@pytest.mark.skipif(not find_spec("fla"), reason="needs fla-core")
@pytest.mark.skipif(is_simulated(), reason="the simulated GPU has a stand-in for the kernels")
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_kernels_own_code_gives_the_stock_gradients_over_tiles_and_a_fork_and_a_wrong_one_is_caught():
    mode = {"TRITON_F32_DEFAULT": "ieee"} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-c", "from tests.engine.test_fla import main; main()"]
    done = subprocess.run(command, env=os.environ | mode, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
