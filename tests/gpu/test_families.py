"""Sparse attention, mixers and n-gram tables on their CUDA path."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import longspan
from longspan.commands.cli import main
from longspan.train.setup import set_up
from tests.engine.test_decoder import assert_as_stock, decoder_for
from tests.engine.test_families import some_rows
from tests.engine.test_indexed import as_on_long_rows
from tests.families import family_model
from tests.helpers import assert_match, batch_of, byte_tokenizer, random_ids, reference, step, tiled

pytestmark = pytest.mark.cuda
TABLE = "ngram_embedding.weight"


@pytest.mark.parametrize("family", ["qwen4_moe_text", "glm_moe_dsa", "nemotron_h", "falcon_h1", "llama4_text"])
def test_gradients_and_replies_match(family):
    model, rows = family_model(family, device="cuda"), some_rows("cuda", (21, 6))
    with as_on_long_rows(2**14):
        assert_match(step(tiled(model, 12, offload="cpu"), **batch_of(rows, "packed")), reference(model, rows))
        assert_as_stock(model, decoder_for(model, 12), random_ids(20).tolist(), 2)


@pytest.mark.parametrize("changes", [{}, {"tuner_type": "qlora", "offload_weights": True}], ids=str)
def test_an_ngram_table_stays_on_the_host_and_plan_counts_it_there(options, tmp_path, changes):
    model = family_model("qwen4_moe_text", vocab_size=260, initializer_range=0.05, ngram_vocab_size_base=5000)
    model.save_pretrained(folder := tmp_path / "model")
    byte_tokenizer().save_pretrained(folder)
    options |= {"model": folder, "max_steps": 1, "gradient_accumulation_steps": 1, "tile_size": "auto"} | changes
    seen = set()

    def note(module, _):
        if (
            isinstance(module, torch.nn.Embedding)
            and module.num_embeddings > 5000
            and type(module.weight) is torch.nn.Parameter
        ):
            seen.add(module.weight.device.type)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        result = longspan.sft(**options)
        assert main(["infer", "--adapters", str(result.checkpoint), "--prompt", "Hi", "--max_new_tokens", "2"]) == 0
    assert seen == {"cpu"}
    table = next(x for name, x in model.named_parameters() if name.endswith(TABLE))
    assert set_up(options | {"add_version": True}).tiling.estimator.weights.tables == 2 * table.numel()


class OuterProducts(TorchDispatchMode):
    """torch 2.13 gives these to Triton on a GPU, which fails where there is no C compiler."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket is torch.ops.aten.bmm and args[0].shape[2] == 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["deepseek_v32", "gemma2"])
@pytest.mark.filterwarnings("ignore:A soft-cap")
def test_our_attention_makes_no_batched_product_of_inner_size_1(family):
    model, ids = tiled(family_model(family, device="cuda"), 12), random_ids(1, 25, device="cuda")
    model(ids, labels=ids)
    with as_on_long_rows(2**14), OuterProducts() as products:
        model(ids, labels=ids).loss.backward()
    assert not products.count
