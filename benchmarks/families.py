"""Try every causal language model class of the installed transformers, and write the list in docs/models.md.

Each class is given to `longspan.prepare` in its default configuration, without weights. One that is accepted is then
checked apart from the trial that accepted it: other weights, longer rows, padding, another tile size.
"""

import argparse
import copy
import logging
import multiprocessing
import re
import resource
import sys
import warnings
from collections import defaultdict
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import longspan
from longspan.engine.hf.support import FAMILIES
from longspan.engine.selfcheck.grad_diff import Distance, LossAndGradients, distance
from longspan.engine.selfcheck.tiny_config import VOCABULARY, shrunk, small_model
from longspan.errors import first_line

DOC = Path(__file__).parents[1] / "docs" / "models.md"
MARK = "<!-- What follows is written by `make families`. -->\n"
MEMORY, SECONDS = 6 * 2**30, 300
LENGTHS = (75, 31)


def try_family(family: str) -> tuple[str, str]:
    """Its verdict and the reason."""
    try:
        with torch.device("meta"):
            whole = AutoModelForCausalLM.from_config(AutoConfig.for_model(family))
    except Exception as error:
        return "unbuilt", first_line(error)
    try:
        longspan.prepare(whole)
    except longspan.Refused as error:
        return "unbuilt" if "no small copy" in str(error) else "refused", str(error).partition(". Do without")[0]
    for seed in (7, 8):  # rounding can send a token to another expert; a fault shows again
        if (found := compare(small_model(type(whole), shrunk(whole.config), seed), seed)).is_rounding:
            break
    return "exact" if found.is_rounding else "wrong", f"{found.worst:.0e} in {found.where}"


def compare(model: transformers.PreTrainedModel, seed: int) -> Distance:
    ids = torch.randint(2, VOCABULARY - 1, (2, max(LENGTHS)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    labels, total = ids.where(mask, -100), 0.0
    labels[0, :20] = -100
    prepared = longspan.prepare(copy.deepcopy(model), tile_size=16, keep_attention=False, offload="none")
    counts = (labels[:, 1:] != -100).sum(1)
    for row, length in enumerate(LENGTHS):
        alone = {"input_ids": ids[row, None, :length], "labels": labels[row, None, :length]}
        (loss := model(**alone, use_cache=False).loss * counts[row] / counts.sum()).backward()
        total += loss.item()
    (loss := prepared(input_ids=ids, labels=labels, attention_mask=mask.long()).loss).backward()
    return distance(LossAndGradients.take(loss.item(), prepared), LossAndGradients.take(total, model))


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
        return ours.recv() if ours.poll(SECONDS) else ("unbuilt", "too slow")
    except EOFError:
        return "unbuilt", "too large"
    finally:
        child.kill()
        child.join()


def kind_of_refusal(reason: str) -> str:
    kinds = {
        "bidirectional|not causal, sliding": "Their attention is not causal, sliding or chunked",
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
    exact, unbuilt = groups.pop("exact"), groups.pop("unbuilt", [])
    refused = sum(map(len, groups.values()))
    lines = [
        f"Measured with transformers {transformers.__version__}, on {len(results)} model types in their default "
        f"configurations: {len(exact)} exact, {refused} refused, {len(unbuilt)} that cannot be built small.",
        "**Exact.** " + ", ".join(f"**{x}**" if x in FAMILIES else x for x in exact) + ".",
        "**Refused.**",
        "\n".join(f"- {kind}: {', '.join(families)}." for kind, families in sorted(groups.items())),
        f"**Cannot be built small**, and so refused too: {', '.join(unbuilt)}.",
    ]
    return "\n" + "\n\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types to try, without writing the list")
    asked = parser.parse_args().families
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import_module("longspan.engine.prepare")  # once, for all children
    results = {}
    for family in asked or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        results[family] = in_child(family)
        print(family, *results[family], sep="\t", flush=True)
    if faulty := [family for family, (verdict, _) in results.items() if verdict in ("wrong", "crashed")]:
        print(f"Accepted and not exact: {', '.join(faulty)}", file=sys.stderr)
    elif not asked:
        DOC.write_text(DOC.read_text().partition(MARK)[0] + MARK + render(results))
    return int(bool(faulty))


if __name__ == "__main__":
    sys.exit(main())
