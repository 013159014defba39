"""Log-probabilities and hidden states under autograd, against the stock model."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import longspan
from longspan import Refused
from tests.engine.test_shared_prefix import every_fork, random_rows
from tests.families import family_model
from tests.helpers import Shapes, assert_match, batch_of, gradients, random_ids, relative_error, tiled, tiny_model
from tests.ranks import in_group

pytestmark = pytest.mark.filterwarnings("ignore:A soft-cap", "ignore:fan_in_fan_out", "error:.*untiled")


def stock_logprobs(model, ids, labels, temperature=1.0):
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float() / temperature
    return -torch.nn.functional.cross_entropy(logits, labels[1:], reduction="none")


def some_loss(rows):
    """A loss that gives every token a different weight, and combines the rows."""
    sums = [(row * torch.linspace(-1, 2, len(row), device=row.device)).sum() for row in rows]
    return torch.stack(sums).div(20).sin().sum()


def result_of(model, loss):
    loss.backward()
    return loss.item(), gradients(model)


def check_logprobs(model, rows, layout, temperature=1.0, wrap=lambda model: model, **settings):
    prepared = tiled(model, 4, **settings)
    with every_fork():
        found = longspan.token_logprobs(wrap(prepared), **batch_of(rows, layout), temperature=temperature)
    lengths = [len(ids) for ids, _ in rows]
    assert found.dtype == torch.float32
    by_row = torch.nn.functional.pad(found, (0, 1))
    by_row = by_row[0].split(lengths) if layout == "packed" else by_row
    assert not any(row[length - 1 :].any() for row, length in zip(by_row, lengths, strict=True))
    by_row = [row[: length - 1] for row, length in zip(by_row, lengths, strict=True)]
    wanted = [stock_logprobs(model, *row, temperature) for row in rows]
    torch.testing.assert_close(by_row, wanted, atol=1e-4, rtol=1e-4)
    assert_match(result_of(prepared, some_loss(by_row)), result_of(model, some_loss(wanted)))


@pytest.mark.parametrize(
    ("family", "lora", "layout", "temperature", "settings"),
    [
        ("llama", False, "right", 1.0, {"share_prefix": False}),
        ("gemma2", False, "packed", 0.7, {"offload": "disk"}),
        ("qwen3_5_text", True, "right", 2.0, {"keep_layers": 1}),
    ],
)
def test_logprobs_and_any_loss_on_them(device, family, lora, layout, temperature, settings):
    check_logprobs(family_model(family, lora, device), random_rows(1, device), layout, temperature, **settings)


def check_hidden_states(model, rows, **settings):
    """Check hidden states as TRL uses them: passed through the LM head, and together with the routers' logits."""
    prepared, batch = tiled(model, 4, **settings), batch_of(rows, "right")
    real, routes = batch["attention_mask"].bool(), hasattr(model.config, "router_aux_loss_coef")
    batch = {name: batch[name] for name in ("input_ids", "attention_mask")}
    batch |= {"output_router_logits": True} if routes else {}

    def run(model):
        output = model.base_model(**batch, use_cache=False)
        routed = [x[real.flatten()].flatten() / 9 for x in output.router_logits] if routes else []
        return result_of(model, some_loss([model.lm_head(output.last_hidden_state)[real][:, 3], *routed]))

    with every_fork():
        assert_match(run(prepared), run(model))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3", "gemma4_text"])
def test_the_backbone_runs_in_tiles(device, family):
    check_hidden_states(family_model(family, device=device), random_rows(2, device))


def _on_ranks(device):
    group = {"group": dist.group.WORLD, "sequence_parallel_mode": "gather"}
    check_logprobs(family_model("llama", device=device), random_rows(1, device), "right", **group)
    model = family_model("mistral", True, device)
    check_logprobs(model, random_rows(2, device), "packed", 0.5, DistributedDataParallel, group=dist.group.WORLD)
    check_hidden_states(family_model("qwen3_moe", device=device), random_rows(3, device), **group)


@pytest.mark.ranks
def test_both_on_two_ranks():
    in_group(2, _on_ranks)


def test_nothing_is_tokens_by_vocabulary():
    model, ids = tiled(tiny_model(), 8), random_ids(1, 50)
    with Shapes() as shapes:
        longspan.token_logprobs(model, ids, labels=ids).sum().backward()
    assert max(shape.numel() // 97 for shape in shapes.seen if 97 in shape and 32 not in shape) <= 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_good_as_the_stock_models(device, dtype):
    model, ids = tiny_model(device=device, initializer_range=0.05), random_ids(40, device=device)
    wanted = result_of(model, stock_logprobs(model, ids, ids).sum())[1]
    model = model.to(dtype)
    theirs = result_of(model, stock_logprobs(model, ids, ids).sum())[1]
    prepared = tiled(model, 8)
    ours = result_of(prepared, longspan.token_logprobs(prepared, ids[None], labels=ids[None]).sum())[1]
    assert relative_error(ours, wanted) <= 1.5 * relative_error(theirs, wanted)


def test_what_token_logprobs_refuses():
    model, ids = tiny_model(), random_ids(1, 9)
    with pytest.raises(Refused, match="prepared model"):
        longspan.token_logprobs(model, ids, labels=ids)
    with pytest.raises(Refused, match="temperature must"):
        longspan.token_logprobs(tiled(model, 4), ids, labels=ids, temperature=0)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma4_text", "qwen3_5_text", "gpt2"])
def test_generate_reads_its_prompt_in_tiles(family):
    model, seen = family_model(family).eval(), []
    batch = batch_of([(x, x) for x in (random_ids(21), random_ids(13, seed=1))], "left")
    asked = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    asked |= {name: batch[name] for name in ("input_ids", "attention_mask")} | {"pad_token_id": 0}
    prepared = tiled(model, 10)
    prepared.get_input_embeddings().register_forward_hook(lambda _, x, __: seen.append(x[0].numel()))
    torch.testing.assert_close(prepared.generate(**asked).logits, model.generate(**asked).logits, atol=1e-4, rtol=1e-4)
    assert max(seen) == 10
