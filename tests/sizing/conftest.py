import json
import re
from typing import NamedTuple

import pytest

from longspan.commands.cli import main
from tests.helpers import tiny_config
from tests.sizing.test_report import DEEP


class Planned(NamedTuple):
    status: int
    result: dict
    shown: str

    def line(self, label):
        """Return the text of the report's line with this label, joined with the unlabelled lines below it."""
        return " ".join(re.search(rf"^{label}  +(.*(\n  .*)*)", self.shown, re.MULTILINE)[1].split())


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def run(flags, config=None):
        (config or tiny_config(**DEEP)).save_pretrained(tmp_path / "model")
        status = main(["plan", "--model", str(tmp_path / "model"), "--json", str(tmp_path / "p.json"), *flags.split()])
        result = json.loads((tmp_path / "p.json").read_text()) if status < 2 else {}
        return Planned(status, result, "".join(capsys.readouterr()))

    return run
