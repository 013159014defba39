"""Try every model type of the installed transformers that writes text, and write the list in docs/models.md.

Each is built as the class that `longspan sft` would load, and given to `longspan.prepare` in its default
configuration, without weights. One that is accepted is then checked apart from the trial that accepted it: other
weights, longer rows, padding, another tile size.
"""

import argparse
import logging
import multiprocessing
import re
import resource
import sys
import time
import warnings
from collections import defaultdict
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import longspan
from longspan.engine.hf.support import FAMILIES
from longspan.engine.selfcheck.depth import shallower
from longspan.engine.selfcheck.grad_diff import Distance, LossAndGradients, distance
from longspan.engine.selfcheck.small_copy import small_config
from longspan.engine.selfcheck.tiny_config import VOCABULARY, small_model, weightless
from longspan.utils.errors import first_line
from tools.defaults import FILLED, default_model

DOC = Path(__file__).parents[1] / "docs" / "models.md"
MARK = "<!-- What follows is written by `make families`. -->\n"
MEMORY, SECONDS = 6 * 2**30, 300
LENGTHS = (75, 31)


def all_types() -> list[str]:
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def try_family(family: str) -> tuple[str, str]:
    """Its verdict and the reason."""
    try:
        whole = default_model(family)
    except Exception as error:
        return "unloaded" if "Unrecognized configuration class" in str(error) else "unbuilt", first_line(error)
    try:
        longspan.prepare(whole)
    except longspan.Refused as error:
        return "refused", str(error).partition(". Do without")[0]
    kind = type(whole)
    config = shallower(weightless(kind, small_config(kind, whole.config))).config
    for seed in (7, 8):  # rounding can send a token to another expert; a fault shows again
        if (found := compare(small_model(kind, config, seed), seed)).is_rounding:
            break
    return "exact" if found.is_rounding else "wrong", f"{found.worst:.0e} in {found.where}"


def compare(model: transformers.PreTrainedModel, seed: int) -> Distance:
    ids = torch.randint(2, VOCABULARY - 1, (2, max(LENGTHS)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    labels, total = ids.where(mask, -100), 0.0
    labels[0, :20] = -100
    counts = (labels[:, 1:] != -100).sum(1)
    for row, length in enumerate(LENGTHS):
        alone = {"input_ids": ids[row, None, :length], "labels": labels[row, None, :length]}
        (loss := model(**alone, use_cache=False).loss * counts[row] / counts.sum()).backward()
        total += loss.item()
    wanted = LossAndGradients.take(total, model)
    prepared = longspan.prepare(model, tile_size=16, keep_attention=False, offload="none")
    (loss := prepared(input_ids=ids, labels=labels, attention_mask=mask.long()).loss).backward()
    return distance(LossAndGradients.take(loss.item(), prepared), wanted)


def in_child(family: str) -> tuple[str, str]:
    """Some classes take all memory or time however small their configuration."""

    def work(pipe: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        try:
            pipe.send(try_family(family))
        except Exception as error:
            pipe.send(("crashed", first_line(error)))

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    (child := context.Process(target=work, args=(theirs,))).start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS) else ("crashed", "too slow")
    except EOFError:
        return "crashed", "too large"
    finally:
        child.kill()
        child.join()


def kind_of_refusal(reason: str) -> str:
    kinds = {
        "bidirectional|not causal, sliding": "Their attention is not causal, sliding or chunked",
        "no small copy": "Their stock code does not run on token ids alone",
        "gradients differ": "In tiles their gradients differ",
        "no list of|in turn|returns more": "Their layers are not a plain stack",
        "mask of its own|passes attention|cut up|Mask": "They build or change the mask themselves",
        "attention interface": "They bypass transformers' attention interface, or call it twice in a layer",
    }
    return next((kind for pattern, kind in kinds.items() if re.search(pattern, reason)), "They do not run in tiles")


def render(results: dict[str, tuple[str, str]]) -> str:
    groups = defaultdict(list)
    for family, (verdict, reason) in results.items():
        groups[kind_of_refusal(reason) if verdict == "refused" else verdict].append(family)
    exact, unbuilt, unloaded = (groups.pop(verdict, []) for verdict in ("exact", "unbuilt", "unloaded"))
    refused = [family for families in groups.values() for family in families] + unloaded

    def row(name: str, types: set[str]) -> str:
        counts = (len(types.intersection(each)) for each in (types, exact, refused, unbuilt))
        return f"| {name} | {' | '.join(map(str, counts))} |"

    causal = results.keys() & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    table = [
        "| Model types | Tried | Exact | Refused | Default does not build |\n|---|--:|--:|--:|--:|",
        row("With a causal language model class", causal),
        row("With only an image-text-to-text class", results.keys() - causal),
        row("All", set(results)),
    ]
    groups["The commands load no class for them"] = unloaded
    lines = [
        f"Measured with transformers {transformers.__version__}. Each `model_type` counts once, so a wrapper and the "
        "language model inside it are two.",
        "\n".join(table),
        "**Exact.** " + ", ".join(f"**{x}**" if x in FAMILIES else x for x in exact) + ".",
        "**Refused.**",
        "\n".join(f"- {kind}: {', '.join(families)}." for kind, families in sorted(groups.items()) if families),
        "**The default does not build** in transformers itself, or needs timm, so there is no verdict. A checkpoint "
        f"gets its own: {', '.join(unbuilt)}.",
        "**Completed defaults.** These defaults do not run as they are, and get the values that a checkpoint would "
        f"supply, from `benchmarks/defaults.py`: {', '.join(sorted(FILLED))}.",
    ]
    return "\n" + "\n\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types to try, without writing the list")
    asked = parser.parse_args().families
    if unknown := sorted(set(asked) - set(all_types())):
        parser.error(f"transformers has no model type that writes text called {', '.join(unknown)}")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import_module("longspan.engine.prepare")  # once, for all children
    results = {}
    for family in asked or all_types():
        start = time.perf_counter()
        results[family] = in_child(family)
        print(family, f"{time.perf_counter() - start:.0f} s", *results[family], sep="\t", flush=True)
    if faulty := [family for family, (verdict, _) in results.items() if verdict in ("wrong", "crashed")]:
        print(f"Accepted and not exact, or crashed: {', '.join(faulty)}", file=sys.stderr)
    elif not asked:
        DOC.write_text(DOC.read_text().partition(MARK)[0] + MARK + render(results))
    return int(bool(faulty))


if __name__ == "__main__":
    sys.exit(main())
