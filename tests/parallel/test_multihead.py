"""`UlyssesMultiheadAttention` against `torch.nn.MultiheadAttention` with the same weights."""

import copy
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from longspan import Refused
from longspan.parallel import UlyssesMultiheadAttention
from tests.ranks import in_group


def pair(*arguments, world_size=None, group=None, **keywords):
    torch.manual_seed(0)
    native = nn.MultiheadAttention(*arguments, **keywords)
    with torch.no_grad():
        for parameter in native.parameters():
            if parameter.ndim == 1:  # biases start at zero, which would hide errors in handling them
                parameter.normal_(std=0.3)
    ours = UlyssesMultiheadAttention(*arguments, **keywords, world_size=world_size, group=group)
    ours.load_state_dict(native.state_dict())
    return native, ours


@pytest.mark.parametrize(
    ("dtype", "batch", "length"),
    [(torch.float32, *shape) for shape in ((1, 3), (2, 256), (1, 257), (3, 301), (1, 2048))]
    + [(torch.bfloat16, *shape) for shape in ((1, 3), (2, 256), (1, 515))],
    ids=str,
)
@pytest.mark.slow
def test_outputs_are_bit_equal_in_training_mode(dtype, batch, length):
    native, ours = pair(1024, 16, batch_first=True, dtype=dtype, world_size=4)
    x, memory = torch.randn(batch, length, 1024, dtype=dtype), torch.randn(batch, 260, 1024, dtype=dtype)
    future = torch.ones(length, length, dtype=torch.bool).triu(1)
    assert torch.equal(ours(x, x, x)[0], native(x, x, x, need_weights=False)[0])
    assert torch.equal(ours(x, memory, memory)[0], native(x, memory, memory, need_weights=False)[0])
    assert torch.equal(ours(x, x, x, is_causal=True)[0], native(x, x, x, None, False, future, is_causal=True)[0])
    padding = torch.arange(length).expand(batch, -1) > length // 2
    assert torch.equal(ours(x, x, x, padding, attn_mask=future)[0], native(x, x, x, padding, False, future)[0])


def cases(device, count):
    """Random constructor arguments, inputs and call arguments, the same in every process."""
    draw = random.Random(1)
    for _ in range(count):
        heads, kind = draw.choice([1, 3, 4, 6]), draw.choice(["self", "memory", "apart", "widths"])
        made = {name: draw.random() < 0.4 for name in ("add_bias_kv", "add_zero_attn", "batch_first")}
        made |= {"embed_dim": 4 * heads, "num_heads": heads, "bias": draw.random() < 0.7, "device": device}
        made |= {"kdim": 5, "vdim": 7} if kind == "widths" else {}
        batch, length = draw.choice([None, 1, 3]), draw.choice([1, 2, 7, 17])
        keys = length if kind == "self" else draw.choice([2, 9])
        generator = torch.Generator().manual_seed(draw.randrange(2**31))

        def noise(*shape, generator=generator):
            return torch.randn(shape, generator=generator).to(device)

        def tokens(count, width, batch=batch, first=made["batch_first"]):
            return noise(*((count,) if batch is None else (batch, count) if first else (count, batch)), width) * 2

        inputs = [tokens(length, 4 * heads), *(tokens(keys, made.get(name, 4 * heads)) for name in ("kdim", "vdim"))]
        which = {"self": (0, 0, 0), "memory": (0, 1, 1)}.get(kind, (0, 1, 2))
        as_numbers = draw.random() < 0.5

        def mask(*shape, as_numbers=as_numbers):
            hidden = (noise(*shape) > 0.3).index_fill(-1, torch.tensor(0, device=device), False)
            return noise(*shape).masked_fill(hidden, -torch.inf) if as_numbers else hidden

        called = {"need_weights": draw.random() < 0.4, "average_attn_weights": draw.random() < 0.5}
        if draw.random() < 0.5:
            called["key_padding_mask"] = mask(*([] if batch is None else [batch]), keys)
        form = draw.choice([None, "causal", (), ((batch or 1) * heads,)])
        if form == "causal":
            future = torch.ones(length, keys, dtype=torch.bool, device=device).triu(1)
            called |= {
                "is_causal": True,
                "attn_mask": future.float().masked_fill(future, -torch.inf) if as_numbers else future,
            }
        elif form is not None:
            called["attn_mask"] = mask(*form, length, keys)
        yield made, inputs, which, called, draw


def run(module, inputs, which, called):
    """Return the module's results and its inputs' gradients, for a loss that weights every element differently."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    results = [x for x in module(*(leaves[index] for index in which), **called) if x is not None]
    sum((3 * x).sin().sum() for x in results).backward()
    return results, [leaves[index].grad for index in sorted(set(which))]


def parameter_gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_every_argument_on_one_device(device):
    for made, inputs, which, called, draw in cases(device, 400):
        native, ours = pair(**made, world_size=draw.choice([1, 2, 4, 8]))
        want = run(native, inputs, which, called)
        if called.get("is_causal") and draw.random() < 0.5:
            del called["attn_mask"]
        assert_close(run(ours, inputs, which, called), want)
        assert_close(parameter_gradients(ours), parameter_gradients(native))


def every_argument(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    for made, inputs, which, called, draw in cases(device, 80):
        native, ours = pair(**made, group=dist.group.WORLD)
        results, gradients = run(native, inputs, which, called)
        axis, salt = int(made["batch_first"] and inputs[0].ndim == 3), draw.random()

        def mine(x, axis=axis, salt=salt):
            """Return this rank's slice of `x`. The slices have random lengths, and may be empty."""
            edges = sorted(random.Random(salt).choices(range(x.shape[axis] + 1), k=size - 1))
            start, stop = list(itertools.pairwise([0, *edges, x.shape[axis]]))[rank]
            return x.narrow(axis, start, stop - start)

        if "key_padding_mask" in called and draw.random() < 0.5:
            called["key_padding_mask"] = mine(called["key_padding_mask"], -1)
        want = [mine(results[0]), *(mine(x, -2) for x in results[1:])], [mine(x) for x in gradients]
        assert_close(run(ours, [mine(x) for x in inputs], which, called), want)
        for parameter in ours.parameters():
            dist.all_reduce(parameter.grad)
        assert_close(parameter_gradients(ours), parameter_gradients(native))

    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True, device=device).eval()
    shared, x = copy.deepcopy(layer), torch.randn(2, 4 * size, 16, device=device)
    shared.self_attn = UlyssesMultiheadAttention(16, 4, batch_first=True, device=device, group=dist.group.WORLD).eval()
    shared.self_attn.load_state_dict(layer.self_attn.state_dict())
    with torch.no_grad():  # without gradients, the layer has a fused path that would skip its attention module
        assert_close(copy.deepcopy(shared)(x.chunk(size, 1)[rank]), layer(x).chunk(size, 1)[rank])

    same = nn.MultiheadAttention(4 * size, size, dropout=0.5, device=device).state_dict()
    dropping = UlyssesMultiheadAttention(4 * size, size, dropout=0.5, device=device, group=dist.group.WORLD)
    dropping.load_state_dict(same)
    x = torch.randn(8, 4 * size, device=device)
    kept = dropping(x, x, x, need_weights=True, average_attn_weights=False)[1] != 0
    assert not torch.equal(kept[0], kept[1])

    with pytest.raises(Refused, match="group has"):
        UlyssesMultiheadAttention(16, 4, world_size=size + 1, group=dist.group.WORLD)
    with pytest.raises(Refused, match="batches of"):
        dropping(*[x.unsqueeze(1).expand(-1, 1 + rank, -1)] * 3)
    with pytest.raises(Refused, match="every rank passes"):
        dropping(x, x, x, key_padding_mask=None if rank else x[:, 0] > 0)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.ranks
def test_every_argument_across_ranks(size):
    in_group(size, every_argument)


def test_evaluation_dropout_and_autocast(device):
    native, ours = pair(32, 4, 0.5, batch_first=True, device=device, world_size=3)
    x = torch.randn(2, 50, 32, device=device)
    weights = ours(x, x, x, need_weights=True, average_attn_weights=False)[1]
    assert (weights == 0).float().mean().item() == pytest.approx(0.5, abs=0.02)
    assert not torch.equal(ours(x, x, x)[0], ours(x, x, x)[0])
    with torch.no_grad():
        assert_close(ours.eval()(x, x, x, need_weights=True), native.eval()(x, x, x))
    future = torch.ones(50, 50, dtype=torch.bool, device=device).triu(1)
    with torch.autocast(device.type, torch.bfloat16):
        got, want = (each(x, x, x, need_weights=False, attn_mask=future)[0] for each in (ours, native))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda module, x: module(x, x[0], x[0]), "dimensions"),
        (lambda module, x: module(x, x[:, :1], x[:, :1]), "one batch size"),
        (lambda module, x: module(x, x, x[:2]), "one length"),
        (lambda module, x: module(x, x, x, attn_mask=torch.zeros(1, 5)), "attn_mask must be"),
        (lambda module, x: module(x, x, x, torch.zeros(1, 5)), "key_padding_mask must be"),
        (lambda module, x: module(x, x, x, torch.zeros(2, 5, dtype=torch.long)), "bool"),
        (lambda module, x: type(module)(8, 2, world_size=0), "positive"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(Refused, match=message):
        call(UlyssesMultiheadAttention(8, 2, world_size=2), torch.randn(5, 2, 8))
