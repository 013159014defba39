"""flash-linear-attention by default, on the simulated GPU's stand-in for it."""

from unittest import mock

import pytest
import torch

import longspan
from longspan.commands.cli import main
from longspan.engine.fused import fla_check
from longspan.engine.planner import choose
from longspan.train.loop import Loop
from tests.engine.test_fla import forked_rows, in_any_dtype
from tests.engine.test_shared_prefix import every_fork
from tests.families import family_model
from tests.helpers import (
    assert_match,
    batch_of,
    byte_tokenizer,
    flags,
    reference,
    step,
    tiled,
    tiny_model,
    write_jsonl,
)
from tests.ranks import on_ranks

pytestmark = pytest.mark.simulated
KIMI = {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
KIMI |= {"linear_num_heads": 2, "linear_head_dim": 8, "num_key_value_heads": 4, "initializer_range": 0.1}
KIMI |= {"kv_lora_rank": 10, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}


def launches(card, model):
    """Of the chunked kernel in a step that has the stock gradients, after the start-up check."""
    rows, prepared = forked_rows("cuda"), tiled(model, 9)
    with every_fork():
        prepared(**batch_of(rows, "right"))
        card.calls.clear()
        assert_match(step(prepared, **batch_of(rows, "right")), reference(model, rows))
    return sum(count for name, count in card.calls.items() if name.startswith("chunk"))


@pytest.fixture
def hybrid(options, tmp_path):
    family_model("qwen3_5_text", vocab_size=260).save_pretrained(folder := tmp_path / "model")
    byte_tokenizer().save_pretrained(folder)
    return options | {"model": folder, "max_steps": 1}


@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear"])
def test_it_runs_where_it_has_passed_its_check_but_not_in_fp32(card, family):
    model = tiny_model(family, device="cuda", **KIMI) if family == "kimi_linear" else family_model(family, True, "cuda")
    assert not launches(card, model)
    with in_any_dtype():
        assert launches(card, model)


@pytest.mark.parametrize("fault", ["output", "state in", "state out", "gradient of the decay", "one token", "crash"])
def test_a_faulty_kernel_is_noticed_at_the_start(card, monkeypatch, fault):
    from tests.simulated_gpu import fla

    right = fla.recurrence

    def faulty(q, k, v, g, beta, state):
        if fault == "crash":
            raise RuntimeError("Failed to find C compiler")
        g = g + 0.1 * (g - g.detach()) * (fault == "gradient of the decay")
        output, state = right(q, k, v, g, beta, state * (0.9 if fault == "state in" else 1))
        is_off = fault == "output" or (fault == "one token" and q.shape[1] == 1)
        return output * (1.05 if is_off else 1), state * (1.05 if fault == "state out" else 1)

    monkeypatch.setattr(fla, "recurrence", faulty)
    model = family_model("qwen3_5_text", device="cuda")
    with pytest.warns(UserWarning, match="C compiler" if fault == "crash" else "kernel differs"):
        assert not fla_check.choose_fla(model, model.device, torch.bfloat16).is_on
        with in_any_dtype():
            assert not launches(card, model)


def test_the_summary_names_the_rule_and_infer_decodes_with_it(card, hybrid, capsys):
    assert main(flags(hybrid)) == 0
    assert "recurrence  flash-linear-attention (its delta rule matched" in capsys.readouterr().out
    card.calls.clear()
    assert main(["infer", "--adapters", str(hybrid["output_dir"]), "--prompt", "Hi", "--max_new_tokens", "3"]) == 0
    assert card.calls["fused_recurrent_gated_delta_rule"] >= 4
    with mock.patch.object(fla_check, "is_installed", lambda _: False):
        assert main(flags(hybrid | {"add_version": True})) == 0
    assert "recurrence  plain PyTorch (auto: install the extra longspan[gpu]" in capsys.readouterr().out


def traces_before_and_in_steps(options):
    counts, traced, train_step = [0], choose.Planner._traced, Loop._train_step

    def counting(planner, *arguments):
        before = len(planner._traces)
        found = traced(planner, *arguments)
        counts[-1] += len(planner._traces) - before
        return found

    def stepping(loop):
        counts.append(0)
        return train_step(loop)

    with mock.patch.object(choose.Planner, "_traced", counting), mock.patch.object(Loop, "_train_step", stepping):
        longspan.sft(**options)
    return counts


@pytest.fixture
def tight(hybrid):
    """Rows of several lengths, and too little memory for a bound to settle the plan."""
    write_jsonl(hybrid["dataset"], [{"input_ids": [x % 250 for x in range(at, at + 40 * at)]} for at in (1, 3, 9)])
    return hybrid | {"tile_size": "auto", "gradient_accumulation_steps": 3, "device_memory": "0.76GiB"}


@pytest.mark.parametrize("changes", [{}, {"tuner_type": "qlora"}, {"tuner_type": "full"}], ids=str)
def test_a_run_traces_nothing_in_its_first_step(card, tight, changes):
    before, first = traces_before_and_in_steps(tight | changes)
    assert (before > 1, first) == (True, 0)


@pytest.mark.ranks
@pytest.mark.cuda(2)
def test_nor_do_ranks_that_share_rows_and_weights(tight):
    for before, first in on_ranks(
        2, traces_before_and_in_steps, tight | {"sequence_parallel_size": 2, "shard": "full"}
    ):
        assert (before > 1, first) == (True, 0)
