"""When a GPU's memory, or the host's pinned memory, is less than it seemed."""

import platform
from unittest import mock

import pytest
import torch

import longspan
from longspan import Failed
from longspan.engine import arguments
from longspan.engine.offload.copy_stream import can_pin
from longspan.engine.prepare import engine_of
from longspan.train.loop import Loop
from longspan.train.optim.optimizer import LossScale
from longspan.utils.devices import is_out_of_memory, unfragmented
from tests.engine.test_trl import DATA, trainer_of
from tests.gpu.test_commands import losses
from tests.helpers import tiny_model, write_jsonl

pytestmark = pytest.mark.simulated
GPU = torch.device("cuda", 0)


@pytest.fixture
def long_rows(options):
    write_jsonl(options["dataset"], [{"input_ids": [at * 7 % 250 for at in range(length)]} for length in (300, 700)])
    return options | {
        "max_length": 700,
        "rope_scaling": "none",
        "tile_size": "auto",
        "max_steps": 2,
        "torch_dtype": "float32",
        "dataset_shuffle": False,
    }


def limited_to(card, share, options, monkeypatch):
    """From the first step on, `share` of what it needs besides the weights. The card still calls all of it free."""
    step, needs = Loop._train_step, []

    def measured(loop):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        if needs and loop.step == 0:
            card.limit(before + share * needs[0])
        outcome = step(loop)
        needs.append(torch.cuda.max_memory_allocated() - before)
        return outcome

    monkeypatch.setattr(Loop, "_train_step", measured)
    return losses(options)


def test_a_step_that_runs_out_is_repeated_with_less_and_trains_the_same(long_rows, card, monkeypatch, capsys):
    """The first row of the step fits, so its gradient must not count twice. Clipping and Adam would hide that."""
    long_rows |= {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.5}
    wanted = limited_to(card, 0.8, long_rows, monkeypatch)
    assert "ran out of memory" not in capsys.readouterr().out
    assert losses(long_rows) == pytest.approx(wanted, abs=1e-4)
    assert "A batch of 700 tokens ran out of memory. Repeating the step within" in capsys.readouterr().out


def test_a_passing_shortage_on_a_short_row_does_not_starve_the_long_ones(long_rows, card):
    call, rooms = Loop._call, []

    def failing_once(loop, *arguments):
        rooms.append(engine_of(loop.model).budget.device)
        if len(rooms) == 1:
            raise RuntimeError("CUDA error: out of memory")
        return call(loop, *arguments)

    with mock.patch.object(Loop, "_call", failing_once):
        losses(long_rows, gradient_accumulation_steps=1)
    assert rooms[1] < rooms[0] / 1000 and rooms[2] == pytest.approx(0.8 * rooms[0])


def test_when_nothing_more_frugal_is_left_the_run_ends_with_advice(long_rows, card, monkeypatch):
    limited_to(card, 0.02, long_rows, monkeypatch)
    with pytest.raises(Failed, match="Out of memory on cuda:0"):
        losses(long_rows)


@pytest.mark.parametrize(
    ("message", "is_full"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", False),
    ],
)
def test_the_libraries_own_words_for_a_full_gpu(message, is_full):
    assert is_out_of_memory(RuntimeError(message)) == is_full


@pytest.mark.parametrize("limit", [0, 2**24], ids=["none", "one slab"])
def test_without_enough_pinned_memory_offloading_goes_on_with_a_note(options, card, capsys, limit):
    options |= {"max_steps": 2, "offload_weights": True}
    for offload in ("cpu", "disk"):
        card.limit_pinned(limit)
        found = losses(options, offload=offload)
        assert capsys.readouterr().out.count("no more pinned memory") == 1
        card.reset()
        assert found == losses(options, offload=offload)


def test_a_probe_tells_whether_so_much_can_be_pinned_and_keeps_none(card):
    card.limit_pinned(2**27)
    assert can_pin(2**27) and can_pin(2**27)
    with pytest.warns(UserWarning, match="pinned"):
        assert not can_pin(2**27 + 1)
    with mock.patch("longspan.engine.offload.copy_stream.free_memory", lambda _: 2**28):
        assert can_pin(2**40)  # it asks for half of the host's memory at most


@pytest.fixture
def native_linux(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-generic")
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)


def test_a_run_has_expandable_segments_from_before_its_weights_load(options, card, native_linux):
    seen, load = [], longspan.models.build.load_weights
    with mock.patch("longspan.models.build.load_weights", lambda *x: seen.append(card.allocator_settings) or load(*x)):
        losses(options, max_steps=1)
        losses(options, max_steps=1)
    assert seen == ["expandable_segments:True"] * 2
    assert card.allocator_settings == "expandable_segments:False"


@pytest.mark.parametrize("case", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "program", "WSL2", "virtual GPU"])
def test_but_not_against_the_users_settings_or_where_they_do_not_work(card, native_linux, monkeypatch, case):
    if case.startswith("PYTORCH"):
        monkeypatch.setenv(case, "max_split_size_mb:512")
    elif case == "WSL2":
        monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    card.allocator_settings = "max_split_size_mb:512" if case == "program" else ""
    card.has_virtual_memory = case != "virtual GPU"
    with unfragmented(GPU):
        assert "expandable_segments:True" not in card.allocator_settings
    assert case != "program" or card.allocator_settings == "max_split_size_mb:512"


def test_an_fp16_overflow_ends_the_attempt_at_its_first_row(options, card, capsys):
    card.reset("t4")
    options |= {"gradient_accumulation_steps": 5, "max_steps": 1}
    wanted = losses(options)
    capsys.readouterr()
    with (
        mock.patch.object(LossScale, "start", lambda is_on: LossScale(is_on, 2.0**30)),
        mock.patch.object(Loop, "_call", autospec=True, side_effect=Loop._call) as made,
        mock.patch.object(Loop, "_pass", autospec=True, side_effect=Loop._pass) as attempts,
    ):
        assert losses(options) == wanted
    assert "overflowed float16" in capsys.readouterr().out
    assert attempts.call_count > 3 and made.call_count < 2 * attempts.call_count + 5


def test_a_device_memory_above_what_is_free_gets_a_note_and_is_kept(options, card, capsys):
    card.reset("rtx4090")
    longspan.sft(**options | {"max_steps": 1, "device_memory": "80GiB"})
    shown = " ".join(capsys.readouterr().out.split())
    assert "80.0 GiB (set by device_memory)" in shown and "only 24.0 GiB of the GPU is free" in shown


def test_trl_has_room_for_the_hidden_states_that_it_is_given(card, tmp_path, monkeypatch):
    """The store alone would fill the card."""
    model = tiny_model("llama", vocab_size=260, hidden_size=512, num_hidden_layers=6, max_position_embeddings=4096)
    monkeypatch.setitem(DATA, "SFT", [{"text": "Notice. " * 500}])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # or TRL reports its use
    monkeypatch.setattr("trl.kernels.chunked_logprob._use_triton", lambda _: False)
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 32)  # in proportion to this vocabulary
    changes = {"use_cpu": False, "max_length": 4096, "max_steps": 1, "per_device_train_batch_size": 1}
    trainer = trainer_of("SFT", longspan.prepare(model.cuda(), tile_size=128), tmp_path, **changes)
    card.memory = torch.cuda.memory_allocated() + 56 * 2**20
    card.limit(card.memory)
    with mock.patch.object(arguments, "hidden_states", side_effect=arguments.hidden_states) as hidden_states:
        assert trainer.train().global_step == hidden_states.call_count == 1
