"""Offloading activations, K/V and weights to CPU memory or disk must give the stock model's results."""

import copy
import errno
import gc
import itertools
import math
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import longspan
from longspan import Failed, Refused
from longspan.engine.offload.disk import DiskTier
from longspan.engine.offload.store import Store
from longspan.engine.offload.tiers import HostTier, TierLimits
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.prepare import attach, engine_of
from tests.copier import DelayedCopier
from tests.engine.test_exactness import VARIANTS, cached_model, rows
from tests.helpers import Shapes, assert_match, batch_of, gradients, random_ids, reference, step, tiled, tiny_model
from tests.ranks import in_group


def with_a_host(device):
    """Simulate offloading on a CPU with a delayed copier. Make K/V pages and pinned slabs small, so there are many."""
    patches = [
        mock.patch("longspan.engine.settings.PAGE", 7),
        mock.patch("longspan.engine.offload.tiers._SLABS", (2**10, 2**13)),
    ]
    patches += [mock.patch("longspan.engine.offload.disk._STAGE", 200)]
    if device.type == "cpu":
        patches.append(mock.patch("longspan.engine.offload.copy_stream.copier_for", DelayedCopier))
    return patches


@pytest.fixture
def host(device):
    patches = with_a_host(device)
    for patch in patches:
        patch.start()
    yield device
    for patch in patches:
        patch.stop()


@pytest.fixture
def written():
    """Count the bytes written to CPU memory and to disk."""
    sizes = {HostTier: 0, DiskTier: 0}

    def counting(kind):
        write = kind.write

        def counted(tier, place, data):
            sizes[kind] += len(data)
            return write(tier, place, data)

        return mock.patch.object(kind, "write", counted)

    with counting(HostTier), counting(DiskTier):
        yield sizes


def open_files(folder):
    if not Path("/proc/self/fd").exists():
        pytest.skip("needs Linux's /proc")
    links = (str(path.readlink()) for path in list(Path("/proc/self/fd").iterdir()) if path.is_symlink())
    return [link for link in links if link.startswith(str(folder))]


@pytest.mark.parametrize("offload", ["cpu", "disk"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@settings(max_examples=15)
@given(
    rows=rows(),
    tile=st.integers(2, 9),
    layout=st.sampled_from(["right", "packed"]),
    flags=st.tuples(*[st.booleans()] * 3),
)
@pytest.mark.slow
def test_any_batch_in_every_tier(host, offload, lora, rows, tile, layout, flags):
    model, rows = cached_model("qwen2", lora, host), [(ids.to(host), labels.to(host)) for ids, labels in rows]
    wishes = dict(zip(["keep_attention", "stream_kv", "offload_weights"], flags, strict=True))
    assert_match(step(tiled(model, tile, offload=offload, **wishes), **batch_of(rows, layout)), reference(model, rows))


@pytest.mark.parametrize("variant", [name for name in VARIANTS if "RoPE" not in name and "hook" not in name])
def test_model_variants_with_everything_offloaded(host, variant):
    model, ids = VARIANTS[variant]().to(host), random_ids(23, device=host)
    prepared = tiled(model, 3, offload="cpu", stream_kv=True, offload_weights=True)
    loss = prepared(input_ids=ids[None], labels=ids[None]).loss
    (loss * -4).backward()
    assert_match(
        (loss.item(), {name: x / -4 for name, x in gradients(prepared).items()}), reference(model, [(ids, ids)])
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_offloading_changes_no_bit_on_a_cpu_even_with_dropout(dtype, tmp_path, written):
    model, ids = tiny_model(lora={"lora_dropout": 0.2}).to(dtype), random_ids(1, 30)
    results = []
    for offload in ("none", "disk"):
        torch.manual_seed(0)
        results.append(step(tiled(model, 4, offload=offload, offload_dir=tmp_path / "new"), input_ids=ids, labels=ids))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert written[DiskTier] > 0


def test_tiers_spill_in_order(host, written):
    model, ids = tiny_model(device=host), random_ids(64, device=host)
    prepared, want, seen = tiled(model, 8, keep_attention=True, stream_kv=False), reference(model, [(ids, ids)]), []
    engine = engine_of(prepared)
    need = engine.planner.choose(engine.spec(prepared), 64, engine.config, MemoryBudget(math.inf), exact=True).memory
    for device_share, host_share in ((1.1, 9), (0.5, 9), (0.5, 0.25), (0, 0.25)):
        written.update({HostTier: 0, DiskTier: 0})
        budget = MemoryBudget(need.device - (1 - device_share) * need.stored, host_share * need.stored)
        attach(prepared, replace(engine, budget=budget))
        with torch.no_grad():
            assert prepared(input_ids=ids[None], labels=ids[None]).loss.item() == pytest.approx(want[0], abs=1e-4)
        written.update({HostTier: 0, DiskTier: 0})
        assert_match(step(prepared, input_ids=ids[None], labels=ids[None]), want)
        seen.append(tuple(size > 0 for size in written.values()))
    assert seen == [(False, False), (True, False), (True, True), (True, True)]


def across_ranks(device):
    for patch in with_a_host(device):
        patch.start()
    rows = [(ids, ids) for ids in (random_ids(50, device=device), random_ids(9, seed=1, device=device))]
    for lora, mode, offload in itertools.product((None, {}), ("auto", "ulysses", "gather"), ("cpu", "disk")):
        model = tiny_model(lora=lora, device=device, num_attention_heads=6)
        # Ranks need not agree on `stream_kv`.
        wishes = {"stream_kv": dist.get_rank() != 1, "keep_attention": offload == "cpu", "offload_weights": True}
        prepared = tiled(model, 2, offload=offload, group=dist.group.WORLD, sequence_parallel_mode=mode, **wishes)
        assert_match(step(prepared, **batch_of(rows, "packed")), reference(model, rows))


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_every_tier_across_ranks():
    in_group(4, across_ranks)


@pytest.mark.slow
def test_streamed_keys_and_values_are_never_whole(host):
    model, ids = tiled(tiny_model(device=host), 4, offload="cpu", stream_kv=True), random_ids(1, 120, device=host)
    model(ids, labels=ids)  # run the kernel's self-check now, so that its tensors are not counted
    with Shapes() as shapes:
        model(ids, labels=ids).loss.backward()
    assert max(shape[0] for shape in shapes.seen if shape[1:] == (2, 8)) == 4


def test_the_next_tile_is_on_its_way_while_this_one_computes_and_few_are(monkeypatch):
    monkeypatch.setattr("longspan.engine.offload.copy_stream.copier_for", DelayedCopier)
    monkeypatch.setattr(DelayedCopier, "most_pending", 0)
    model, ids, late = tiled(tiny_model(), 4, offload="cpu", keep_attention=True), random_ids(1, 80), []
    peek = Store.peek

    def watched(store, key):
        if store._entries[key].arriving is None:
            late.append(key)
        return peek(store, key)

    monkeypatch.setattr(Store, "peek", watched)
    model(ids, labels=ids).loss.backward()
    assert not late
    assert 4 <= DelayedCopier.most_pending <= 12


def test_the_delayed_copier_catches_a_missing_wait(monkeypatch):
    read = HostTier.read

    def read_with_nothing_to_wait_for(tier, place, data):
        read(tier, place, data)
        return lambda: None

    monkeypatch.setattr("longspan.engine.offload.copy_stream.copier_for", DelayedCopier)
    monkeypatch.setattr(HostTier, "read", read_with_nothing_to_wait_for)
    monkeypatch.setattr("longspan.engine.offload.store._LEAVING", math.inf)
    monkeypatch.setattr(Store, "clear", lambda _: None)
    ids = random_ids(1, 12)
    assert tiled(tiny_model(), 4, offload="cpu")(ids, labels=ids).loss.isnan()


def test_host_memory_is_reused_within_a_call(host):
    store = Store(TierLimits(0, math.inf), copier := longspan.engine.offload.copy_stream.copier_for(host))
    with mock.patch.object(copier, "host_buffer", wraps=copier.host_buffer) as pinned:
        for index in range(200):
            store.put(index, torch.full((50,), index, device=host))
            assert index < 2 or store.take(index - 2)[0] == index - 2
    assert pinned.call_count == 2  # three tensors, in slabs of two


def test_a_slow_disk_holds_up_the_writer_and_not_more_than_a_few_tensors(tmp_path, monkeypatch):
    write, done, checked = DiskTier._write, [], threading.Event()

    def slow(*arguments):
        checked.wait(0.01 if len(done) < 19 else 30)
        write(*arguments)
        done.append(1)

    monkeypatch.setattr(DiskTier, "_write", slow)
    store = Store(TierLimits(0, 0, tmp_path))
    for index in range(20):
        store.put(index, torch.full((2, 5), index).t())
        assert index + 1 - len(done) <= 3
    assert len(done) < 20
    checked.set()
    assert [int(store.take(index)[4, 1]) for index in range(20)] == list(range(20))


def test_the_file_has_no_name_and_goes_with_the_call(tmp_path):
    model, ids = tiled(tiny_model(), 4, offload="disk", offload_dir=tmp_path), random_ids(1, 30)
    threads = set(threading.enumerate())
    gc.disable()
    try:
        for finish in (lambda loss: loss.backward(), lambda loss: None):
            loss = model(ids, labels=ids).loss
            # The open file has no name, so even a killed process leaves nothing behind.
            assert (len(open_files(tmp_path)), list(tmp_path.iterdir())) == (1, [])
            finish(loss)
            del loss
            assert (open_files(tmp_path), set(threading.enumerate()) - threads) == ([], set())
    finally:
        gc.enable()


@pytest.mark.parametrize("good_writes", [0, 30, 65], ids=["at once", "forward", "backward"])
def test_a_full_disk_is_an_error_and_never_a_wrong_number(tmp_path, monkeypatch, good_writes):
    stock, ids, count, write = tiny_model(), random_ids(30), itertools.count(), DiskTier._write
    model = tiled(stock, 4, offload="disk", offload_dir=tmp_path)

    def filling(*arguments):
        if next(count) == good_writes:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(DiskTier, "_write", filling)
    with pytest.raises(Failed, match=r"No space left.*--offload_dir"):
        model(ids[None], labels=ids[None]).loss.backward()
    assert not open_files(tmp_path)
    model.zero_grad()
    assert_match(step(model, input_ids=ids[None], labels=ids[None]), reference(stock, [(ids, ids)]))


def test_free_space_and_the_folder_are_checked_first(tmp_path, monkeypatch, written):
    (tmp_path / "file").touch()
    with pytest.raises(Refused, match="not a writable folder"):
        tiled(tiny_model(), 4, offload_dir=tmp_path / "file/below")
    monkeypatch.setattr("longspan.engine.offload.disk.free_space", lambda _: 1000)
    with pytest.raises(Failed, match="Offloading needs"):
        tiled(tiny_model(), 4, offload="disk")(random_ids(1, 30), labels=random_ids(1, 30))
    assert not written[DiskTier]


def test_parked_weights_visit_one_layer_at_a_time_and_the_model_stays_whole(host):
    stock, ids = tiny_model(lora={}, device=host, num_hidden_layers=3), random_ids(1, 10, device=host)
    model = tiled(stock, 4, offload_weights=True)
    weights = [layer.mlp.up_proj.base_layer.weight for layer in model.get_decoder().layers]
    homes, away = [weight.data_ptr() for weight in weights], []
    assert all(weight.is_cpu for weight in weights)
    for layer in model.get_decoder().layers:
        layer.mlp.register_forward_hook(
            lambda *_: away.append([x.data_ptr() != y for x, y in zip(weights, homes, strict=True)])
        )
    model(input_ids=ids, labels=ids).loss.backward()
    assert [visit.index(True) for visit in away[::3]] == [0, 1, 2, 2, 1, 0]
    assert all(sum(visit) == 1 for visit in away)
    assert [weight.data_ptr() for weight in weights] == homes

    want = stock.eval().generate(ids, max_new_tokens=4, do_sample=False)
    assert torch.equal(model.eval().generate(ids, max_new_tokens=4, do_sample=False), want)
    assert torch.equal(copy.deepcopy(model).to(host).generate(ids, max_new_tokens=4, do_sample=False), want)
    torch.testing.assert_close(longspan.unprepare(model).state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_tier_reuses_freed_room_for_tensors_of_another_size(tier, tmp_path):
    copier = DelayedCopier(torch.device("cpu"))
    store = Store(TierLimits(0, math.inf if tier == "host" else 0, tmp_path), copier)
    kind, grown = HostTier if tier == "host" else DiskTier, []
    grow = kind._grow
    with (
        mock.patch("longspan.engine.offload.tiers._SLABS", (2**12, 2**12)),
        mock.patch.object(kind, "_grow", lambda *given: grown.append(grow(*given)) or grown[-1]),
    ):
        for count, size in ((12, 1024), (8, 1536), (16, 768)):
            tensors = torch.randn(count, size)
            for key, tensor in enumerate(tensors):
                store.put(key, tensor)
            assert torch.equal(torch.stack([store.take(key) for key in range(count)]), tensors)
    assert sum(map(len, grown)) == 12 * 1024 * 4
