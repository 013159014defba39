import json
from unittest import mock

import pytest

from longspan import Refused, verify
from longspan.attention import blockwise
from longspan.commands.cli import main
from tests.families import family_model
from tests.ranks import on_ranks


@pytest.mark.parametrize("flags", ["", "--tuner_type full --tile_size 7", "--torch_dtype bf16", "--torch_dtype fp16"])
def test_a_sound_engine_matches(model_folder, tmp_path, capsys, flags):
    path = tmp_path / "result.json"
    assert main(["verify", "--model", str(model_folder), "--length", "60", "--json", str(path), *flags.split()]) == 0
    result, said = json.loads(path.read_text()), capsys.readouterr().out
    assert result["matches"] and 0 < result["gradient_error"] < result["tolerance"] and result["loss_error"] < 0.01
    assert "stock SDPA" in said and "Match" in said


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.slow
def test_a_fault_in_the_kernel_that_leaves_the_loss_right_is_a_mismatch(model_folder, tmp_path, capsys, dtype, tuner):
    """The fault gives earlier tiles' keys no gradient. It needs over 200 tokens, so the self-check misses it."""
    call = blockwise._call

    def faulty(method, shape, scale, *tensors):
        results = call(method, shape, scale, *tensors)
        is_hit = len(results) == 3 and shape is blockwise._Shape.FULL and len(results[1]) > 100
        return [results[0], results[1] * 0, results[2] * 0] if is_hit else results

    path = tmp_path / "result.json"
    with mock.patch.object(blockwise, "_call", faulty):
        flags = f"--torch_dtype {dtype} --tuner_type {tuner}".split()
        assert main(["verify", "--model", str(model_folder), "--json", str(path), *flags]) == 1
    result = json.loads(path.read_text())
    assert not result["matches"] and result["loss_error"] < 0.01 < result["gradient_error"]
    assert "Mismatch" in capsys.readouterr().out


def layouts(folder):
    cases = [
        {"sequence_parallel_size": 2},
        {"tp_size": 2, "use_rslora": True},
        {"shard": "full", "tuner_type": "full"},
        {"shard": "optimizer", "sequence_parallel_size": 2},
    ]
    return [verify(model=folder, length=40, torch_dtype="float32", **case) for case in cases]


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_it_runs_on_the_layout_that_is_asked_for(model_folder):
    first, second = on_ranks(2, layouts, model_folder)
    assert first == second and all(result["matches"] for result in first)


def test_a_model_without_sdpa_and_with_a_window_beyond_the_row(tmp_path, capsys):
    family_model("gpt_oss", sliding_window=100).save_pretrained(tmp_path)
    result = verify(model=tmp_path, length=30, torch_dtype="float32")
    assert result["matches"] and "--length 612" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [{"engine": "stock"}, {"length": 513}, {"length": 2}])
def test_what_cannot_be_compared_is_refused(model_folder, flags):
    with pytest.raises(Refused, match=r"Leave out|--length"):
        verify(model=model_folder, **flags)


@pytest.mark.hub
@pytest.mark.exhaustive
def test_real_weights():
    assert verify(model="openai-community/gpt2", length=64, torch_dtype="float32")["matches"]


def test_the_balance_loss_is_compared_and_unused_flags_are_named(tmp_path, capsys):
    family_model("qwen3_moe").save_pretrained(tmp_path)
    plain, balanced = (
        verify(model=tmp_path, length=30, torch_dtype="float32", packing=True, router_aux_loss_coef=x) for x in (0, 0.5)
    )
    assert balanced["matches"] and balanced["loss"] > plain["loss"] + 0.5
    assert "does not use --packing" in capsys.readouterr().out
