"""Write the table of well-known models in docs/models.md: whether each trains, and the longest row that fits."""

import argparse
import copy
import logging
import re
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

from transformers import AutoConfig

from longspan.engine.hf.support import check_model
from longspan.engine.selfcheck.parity import check_exact
from longspan.models.blueprint import Blueprint, make_blueprint
from longspan.models.placement import choose_placement
from longspan.options.resolve import check_values, complete
from longspan.sizing.estimate import LONGEST, Estimator
from longspan.sizing.machine import survey
from longspan.utils.errors import Refused
from tools.published import PUBLISHED

DOC = Path(__file__).parents[1] / "docs" / "models.md"
START, END = "<!-- The table is written by `make benchmark-models`. -->\n", "<!-- End of the table. -->\n"
MACHINES = {24: 128, 80: 512}  # GiB of GPU memory: GiB of CPU memory
GAIN = 1.1  # the table uses --offload_weights only where it makes the longest row over this many times as long


def blueprint_of(name: str, folder: str) -> Blueprint:
    """Make the blueprint that `longspan plan --device cuda --tuner_type qlora` would, or raise the same refusal."""
    family, changes = PUBLISHED[name]
    AutoConfig.for_model(family, **copy.deepcopy(changes), dtype="bfloat16").save_pretrained(folder)
    options = complete(check_values({"model": folder, "tuner_type": "qlora", "max_length": 1024}), needs_data=False)
    blueprint = make_blueprint(options, choose_placement("bfloat16", device_type="cuda"), needs_weights=False)
    check_model(blueprint.skeleton)
    check_exact(blueprint.skeleton)
    return blueprint


def longest_row(estimator: Estimator, gpu: int, host: int) -> str:
    """Return a table cell: the longest row that fits, and whether GPU or host memory limits it.

    The machine is given no disk, so a shortage of disk is reported as a shortage of host memory.
    """
    options = estimator.blueprint.options.updated(device_memory=f"{gpu}GiB", host_memory=f"{host}GiB")
    plain = replace(estimator, machine=survey(options, estimator.blueprint.placement.device, 1)._replace(disk=0))
    offloaded = plain.with_options(offload_weights=True)
    length, further = plain.longest(), offloaded.longest()
    best, length = (offloaded, further) if further > GAIN * length or not length else (plain, length)
    if length == LONGEST:
        return f"over {length:,}"
    limit = "GPU" if best.at(max(int(1.02 * length), 1024)).shortage == "device" else "host"
    return f"{length // 1000 * 1000:,}{'‡' * (best is offloaded)} ({limit})" if length >= 1000 else f"none ({limit})"


def row(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            blueprint = blueprint_of(name, folder)
        except Refused as error:
            print(f"{name}: {error}", file=sys.stderr)
            return f"| {name} | | no |{' |' * len(MACHINES)}"
    size = sum(x.numel() for x in blueprint.skeleton.parameters() if not x.requires_grad)
    estimator = Estimator(blueprint, survey(blueprint.options, blueprint.placement.device, 1))
    lengths = [longest_row(estimator, gpu, host) for gpu, host in MACHINES.items()]
    return f"| {name} | {size / 1e9:.1f}B | yes | {' | '.join(lengths)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only print the models whose names contain one of these words")
    asked = parser.parse_args().names
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "Cannot trace")  # the table says "traced", so fail rather than use a rough bound
    machines = " | ".join(f"{gpu} GiB GPU, {host} GiB host" for gpu, host in MACHINES.items())
    lines = [f"| Model | Parameters | Trains | {machines} |", f"|---|--:|---|{'--:|' * len(MACHINES)}"]
    for name in PUBLISHED:
        if not asked or any(part in name for part in asked):
            lines.append(row(name))
            print(lines[-1], flush=True)
    if not asked:
        before, _, after = re.split(f"{re.escape(START)}|{re.escape(END)}", DOC.read_text())
        DOC.write_text(before + START + "\n" + "\n".join(lines) + "\n\n" + END + after)


if __name__ == "__main__":
    main()
