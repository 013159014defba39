"""A built wheel and a git install both run the README's example away from the checkout. Run by `make test-install`.

They need a package index, and the git install takes the last commit, so `make test` leaves them out.
"""

import os
import re
import subprocess
import sys

import pytest

from tests.manual import CHECKOUT, follow
from tests.test_manual import save_reader


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_readmes_example(tmp_path, monkeypatch, route):
    site = tmp_path / "site"
    monkeypatch.chdir(tmp_path)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    package = f"git+{CHECKOUT.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", CHECKOUT)
        (package,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package)
    assert run(sys.executable, "-c", "import longspan; print(longspan.__file__)").startswith(str(site))
    run(sys.executable, CHECKOUT / "examples/contracts.py", "contracts")
    example = re.search(r"## From a folder of documents.*?\n## ", (CHECKOUT / "README.md").read_text(), re.DOTALL)[0]
    follow(example, {"MODEL": save_reader(tmp_path / "tiny")}, lambda words: run(site / "bin/longspan", *words))
    assert list(tmp_path.glob("eval*/**/report.html")) or list(tmp_path.glob("tuned/**/report.html"))
    assert (tmp_path / "merged/model.safetensors").exists()
