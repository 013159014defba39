import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.helpers import DEVICES, byte_tokenizer, chat, tiny_model, write_jsonl

settings.register_profile("repeatable", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("repeatable")
# Hypothesis also draws the constants of all imported source, so its cases would depend on which tests ran before.
providers._get_local_constants = providers.Constants


@pytest.fixture(autouse=True, scope="session")
def token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGSPAN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_model("llama", vocab_size=260, initializer_range=0.1, tie_word_embeddings=True).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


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
