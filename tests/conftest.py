import gc
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from transformers.integrations import hub_kernels

import longspan
from longspan.attention.select import choose_kernel
from longspan.dataset.encode import Encoder
from longspan.dataset.load import Data, load_data
from longspan.engine.fused import experts_check, fla_check, liger_check, sparse_check
from longspan.objectives.base import objective_for
from longspan.options.schema import RlhfOptions, SftOptions
from tests.dataset.helpers import TOKENIZER
from tests.helpers import DEVICES, byte_tokenizer, chat, tiny_model, with_notices, write_jsonl
from tests.pictures import write_model
from tests.simulated_gpu import is_simulated

settings.register_profile("repeatable", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("repeatable")
# Hypothesis also draws the constants of all imported source, so its cases would depend on which tests ran before.
providers._get_local_constants = providers.Constants
# The stock model is the reference, so it keeps its plain delta rule even where flash-linear-attention is installed.
getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {})["fla"] = ()
if not torch.cuda.is_available():  # or the commands would refuse a card that this build of PyTorch cannot use
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True, scope="session")
def token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGSPAN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def ranks_only_where_marked(request, monkeypatch):
    """So that `make test-fast` stays fast."""

    def refuse(*_):
        pytest.fail("This test starts ranks. Mark it with `ranks` or `faults`.")

    if not any(map(request.node.get_closest_marker, ("ranks", "faults"))):
        monkeypatch.setattr("tests.ranks.started", refuse)
        monkeypatch.setattr("longspan.launch.launcher.start_processes", refuse)


def pytest_collection_modifyitems(config, items):
    """Tests that need GPUs which are not here are left out. `make test-simulated-gpu` runs them."""

    def can_run(item):
        if item.get_closest_marker("simulated"):
            return is_simulated()
        marker = item.get_closest_marker("cuda")
        return not marker or torch.cuda.device_count() >= max(marker.args, default=1)

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    # The browser's tests are the longest, so they go first and no worker is left alone with them at the end.
    items[:] = sorted(filter(can_run, items), key=lambda item: not item.get_closest_marker("browser"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of torch and transformers, for half a second


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def card():
    """The simulated card, as an H100 that no kernel has been checked on."""
    from tests.simulated_gpu.card import card

    def renew():
        card.reset()
        choose_kernel.cache_clear()
        liger_check._find_fault.cache_clear()
        fla_check._find_fault.cache_clear()
        sparse_check.race_sparse.cache_clear()
        experts_check.race_experts.cache_clear()

    renew()
    yield card
    renew()


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.cuda] if name == "cuda" else []) for name in DEVICES])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_model("llama", vocab_size=260, initializer_range=0.1, tie_word_embeddings=True).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    """Gives the folder of a tiny vision-language model of a family, with its processor."""
    return cache(lambda family: write_model(family, tmp_path_factory.mktemp("models") / family))


@pytest.fixture
def options(model_folder, tmp_path):
    """A small run on five conversations of unequal length: steps of 2, 2 and 1 rows."""
    records = [chat("Clause. " * (3 * index) + "How long?", f"{10**index} days.") for index in range(5)]
    return {
        "model": model_folder,
        "dataset": write_jsonl(tmp_path / "train.jsonl", records),
        "output_dir": tmp_path / "run",
        "add_version": False,
        "torch_dtype": "float32",
        "tile_size": 32,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "report_to": "none",
    }


@pytest.fixture(scope="session")
def train(model_folder, tmp_path_factory):
    """Gives the checkpoint of a few large steps with these options."""
    made = {}

    def run(**options):
        if repr(options) not in made:
            folder = tmp_path_factory.mktemp("trained")
            rows = write_jsonl(folder / "rows.jsonl", [chat("How long?", "Ten days."), chat("Who pays?", "Buyer.")])
            usual = {"model": model_folder, "dataset": rows, "max_steps": 3, "learning_rate": 0.02, "report_to": "none"}
            usual |= {"output_dir": folder, "torch_dtype": "float32"}
            made[repr(options)] = longspan.sft(**usual | options).checkpoint
        return made[repr(options)]

    return run


@pytest.fixture
def read(model_folder, tmp_path):
    """The rows that `sft` would train on, from records or from a file, as texts with ⟦ ⟧ around what is trained."""

    def read(records, **flags):
        path = write_jsonl(tmp_path / "rows.jsonl", records) if isinstance(records, list) else records
        found = longspan.data(model=model_folder, dataset=path, samples=99, **flags)
        return sorted(sample["text"] for sample in found["samples"])

    return read


@dataclass(frozen=True)
class DataWithNotices(Data):
    notices: Sequence[str] = ()


@pytest.fixture
def load(tmp_path):
    """From records, from a file's bytes, or with None from what `file` already names."""

    def load(content, tokenizer=TOKENIZER, suffix="", file="rows.jsonl", **options):
        path = tmp_path / file
        if content is not None:
            path.write_bytes(content) if isinstance(content, bytes) else write_jsonl(path, content)
        options = (RlhfOptions if "rlhf_type" in options else SftOptions)(**{"dataset": f"{path}{suffix}"} | options)
        data, notices = with_notices(load_data, objective_for(options), Encoder(tokenizer, len(tokenizer), options))
        return DataWithNotices(**vars(data), notices=notices)

    return load
