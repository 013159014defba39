import pytest

import longspan
from tests.helpers import chat, write_jsonl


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
