"""A built wheel and a git install both run `sft` away from the checkout. Run by `make test-install`.

They need a package index, and the git install takes the last commit, so `make test` leaves them out.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_trains(options, tmp_path, route):
    site = tmp_path / "site"

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    package = f"git+{CHECKOUT.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", CHECKOUT)
        (package,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package)
    assert run(sys.executable, "-c", "import longspan; print(longspan.__file__)").startswith(str(site))
    run(site / "bin/longspan", "sft", *(f"--{name}={value}" for name, value in options.items()))
    assert (options["output_dir"] / "checkpoint-4/adapter_model.safetensors").exists()
