"""No code from the hub runs unasked, in the commands or under `prepare`."""

import importlib
import json
import shutil
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
from torch import nn
from transformers import AutoModelForCausalLM

import longspan
from longspan import Refused
from longspan.engine.planner.trace import footprint
from longspan.engine.prepare import engine_of
from longspan.models.hub_code import import_bitsandbytes
from longspan.options.schema import SftOptions
from tests.families import family_model
from tests.helpers import assert_match, byte_tokenizer, random_ids, reference, step, stock_model

pytestmark = pytest.mark.simulated


class Wrong(nn.Module):
    """Stands for any kernel from the hub. It also reads a number, which a trace cannot."""

    def forward(self, x, *others, **_):
        wrong = x * (x.abs().max().item() + 2)
        return (wrong, others[0]) if others else wrong


@contextmanager
def hub_serving_wrong_kernels():
    from kernels import LayerRepository

    with pytest.MonkeyPatch.context() as patch:
        loading = sys.modules[LayerRepository.__module__]
        patch.setattr(loading, "_get_layer_memoize", lambda *_: Wrong)
        patch.setattr(Wrong, "can_torch_compile", True, raising=False)
        yield


@pytest.mark.filterwarnings("error:Cannot trace")
def test_prepare_takes_them_out_for_good(model_folder):
    ids = random_ids(23, device="cuda")
    wanted = reference(stock_model(model_folder, device_map="cuda").train(), [(ids, ids)])
    with hub_serving_wrong_kernels():
        model = AutoModelForCausalLM.from_pretrained(model_folder, device_map="cuda")
        assert abs(model(ids[None], labels=ids[None]).loss - wanted[0]) > 0.01
        with pytest.warns(UserWarning, match="own code back"):
            longspan.prepare(model, tile_size=5)
        assert_match(step(model.eval().train(), input_ids=ids[None], labels=ids[None]), wanted)
        assert footprint(engine_of(model).spec(model), 8).working > 0

        model.use_kernels = True
        with pytest.raises(Refused, match="switched on after"):
            model(input_ids=ids[None], labels=ids[None])
        model.kernel_config = object()
        with pytest.raises(Refused, match="use_kernels=False"):
            longspan.prepare(model)


@pytest.mark.filterwarnings("error")
def test_a_model_that_was_loaded_on_the_cpu_fetches_none_once_it_has_moved(model_folder):
    model, ids = longspan.prepare(AutoModelForCausalLM.from_pretrained(model_folder)), random_ids(1, 9, device="cuda")
    assert model.cuda().train()(ids, labels=ids).loss.isfinite()


@pytest.mark.parametrize("engine", ["tiled", "stock"])
def test_a_config_cannot_name_one(options, tmp_path, engine):
    folder = tmp_path / "model"
    family_model("qwen3_moe", vocab_size=260).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    named = {"attn_implementation": "kernels-community/flash-attn3", "experts_implementation": "sonicmoe"}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | named))
    assert longspan.sft(**options | {"model": folder, "engine": engine, "max_steps": 1}).checkpoint.exists()


def test_the_stock_engine_refuses_what_only_the_hub_could_run(options, tmp_path):
    with pytest.raises(Refused, match=r"kernel from the hub.*--trust_remote_code"):
        longspan.sft(**options, engine="stock", attn_impl="flash_attention_2")
    folder = shutil.copytree(options["model"], tmp_path / "model")
    quantised = {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | quantised))
    with pytest.raises(Refused, match="runs mxfp4 models with a kernel from the hub"):
        longspan.sft(**options | {"model": folder}, engine="stock")


def test_bitsandbytes_cannot_reach_the_hub_as_it_is_imported(tmp_path, monkeypatch):
    """The real one tries only on a CPU with AVX-512 BF16."""
    (tmp_path / "bitsandbytes.py").write_text("try:\n    import kernels\nexcept ImportError:\n    kernels = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        sys.modules.pop("bitsandbytes", None)
        import_bitsandbytes(SftOptions())
        assert sys.modules["bitsandbytes"].kernels is None
        assert importlib.import_module("kernels").get_kernel
