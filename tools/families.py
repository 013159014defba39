"""Try every text-generating model type of the installed transformers, and write the list in docs/models.md.

Each type is built from its default configuration, without weights, as the class that `longspan sft` would load. It is
then passed to `longspan.prepare`. If `prepare` accepts it, its gradients are compared with the stock model's again,
independently of `prepare`'s self-check: with other weights, longer rows, padding and another tile size. A type
that takes images or videos is tried with those in the same way.
"""

import argparse
import inspect
import logging
import multiprocessing
import re
import resource
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import longspan
from longspan.batch.visual import Kind
from longspan.engine.hf.support import FAMILIES, IMAGE_FAMILIES, VIDEO_FAMILIES
from longspan.engine.hf.vision import PIXELS
from longspan.engine.selfcheck.depth import shallower
from longspan.engine.selfcheck.grad_diff import Distance, LossAndGradients, distance
from longspan.engine.selfcheck.images import check_visuals
from longspan.engine.selfcheck.small_copy import small_config
from longspan.engine.selfcheck.small_tower import Picture, SmallTower, small_tower
from longspan.engine.selfcheck.tiny_config import VOCABULARY, small_model, weightless
from longspan.utils.errors import first_line
from tools.defaults import FILLED, default_model

DOC = Path(__file__).parents[1] / "docs" / "models.md"
MARK = "<!-- What follows is written by `make families`. -->\n"
MEMORY, SECONDS = 6 * 2**30, 300
LENGTHS = (75, 31)
ROWS = [20, Picture(3, 4, 4), 1, Picture(4, 2, 2), 3, Picture(2, 2, 3), 12], [1, Picture(3, 3, 2), 9]


class Verdict(NamedTuple):
    word: (
        str  # exact, wrong, refused, crashed, unbuilt or unloaded; "none" if the type has no tower, or takes no videos
    )
    reason: str = ""


def all_types() -> list[str]:
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def has_tower(family: str) -> bool:
    parts = transformers.CONFIG_MAPPING[family].sub_configs
    return family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES or "vision_config" in parts


def try_family(family: str) -> tuple[str, str]:
    """Return the verdict on one model type (exact, wrong, refused, unbuilt or unloaded), and the reason."""
    try:
        whole = default_model(family)
    except Exception as error:
        return "unloaded" if "Unrecognized configuration class" in str(error) else "unbuilt", first_line(error)
    try:
        longspan.prepare(whole)
    except longspan.Refused as error:
        return "refused", str(error).partition(". To run without tiles")[0]
    kind = type(whole)
    config = shallower(weightless(kind, small_config(kind, whole.config))).config
    for seed in (7, 8):  # rounding may route a token to another expert once, but a real bug fails with both seeds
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


def try_visuals(family: str, kind: Kind) -> tuple[str, str]:
    """Like `try_family`, with images or videos."""
    whole = default_model(family)
    if kind == "video" and PIXELS[kind] not in inspect.signature(whole.forward).parameters:
        return "none", ""
    try:
        longspan.prepare(whole)
        check_visuals(whole, kind)
    except longspan.Refused as error:
        return "refused", str(error).partition(". To run without tiles")[0]
    small = small_tower(type(whole), whole.config, kind)
    for seed in (7, 8):
        if (found := compare_visuals(small, seed)).is_rounding:
            break
    return "exact" if found.is_rounding else "wrong", f"{found.worst:.0e} in {found.where}"


def compare_visuals(small: SmallTower, seed: int) -> Distance:
    model, total = small.model(seed), 0.0
    rows = [small.row(model, parts, seed + at) for at, parts in enumerate(ROWS)]
    for row in rows:
        ids = row["input_ids"]
        row |= {"labels": ids.where(ids != ids.mode().values, -100), "attention_mask": torch.ones_like(ids)}
    counts = [int((row["labels"][:, 1:] != -100).sum()) for row in rows]
    for row, count in zip(rows, counts, strict=True):
        (loss := model(**row, use_cache=False).loss * count / sum(counts)).backward()
        total += loss.item()
    wanted, batch = LossAndGradients.take(total, model), {}
    for name, x in rows[0].items():
        if x.shape == rows[0]["input_ids"].shape:
            batch[name] = pad_sequence([row[name][0] for row in rows], True, -100 if name == "labels" else 0)
        else:
            batch[name] = torch.cat([row[name] for row in rows])
    prepared = longspan.prepare(model, tile_size=sum(batch["input_ids"].shape) // 7, keep_attention=False)
    (loss := prepared(**batch).loss).backward()
    return distance(LossAndGradients.take(loss.item(), prepared), wanted)


def verdicts_on(family: str) -> dict[str, Verdict]:
    """The verdicts with text, images and videos."""
    found = {"text": in_child(partial(try_family, family))}
    is_tried = found["text"].word in ("exact", "refused") and has_tower(family)
    return found | {x: in_child(partial(try_visuals, family, x)) if is_tried else Verdict("none") for x in PIXELS}


def in_child(attempt: Callable[[], tuple[str, str]]) -> Verdict:
    """Run `attempt` in a child process with limited memory and time. Some classes use up both even when tiny."""

    def work(pipe: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        try:
            pipe.send(attempt())
        except Exception as error:
            pipe.send(("crashed", first_line(error)))

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    (child := context.Process(target=work, args=(theirs,))).start()
    theirs.close()
    try:
        return Verdict(*ours.recv()) if ours.poll(SECONDS) else Verdict("crashed", "too slow")
    except EOFError:
        return Verdict("crashed", "too large")
    finally:
        child.kill()
        child.join()


def kind_of_refusal(reason: str) -> str:
    kinds = {
        "bidirectional|not causal, sliding": "their attention is not causal, sliding-window or chunked",
        "no small copy": "the stock model does not run on token ids alone",
        "gradients differ": "their gradients in tiles differ from the stock model's",
        "no list of|in turn|returns more": "their layers do not simply run one after another",
        "mask of its own|passes attention|cut up|Mask": "they build or change the attention mask themselves",
        "attention interface": "a layer bypasses transformers' attention interface, or calls it twice",
    }
    return next(
        (kind for pattern, kind in kinds.items() if re.search(pattern, reason)),
        "they cannot be run one tile at a time",
    )


def render_visuals(results: dict[str, dict[str, Verdict]]) -> list[str]:
    def having(kind: str, word: str) -> list[str]:
        return [family for family, verdicts in results.items() if verdicts[kind].word == word]

    lines = []
    for kind, tested in (("image", IMAGE_FAMILIES), ("video", VIDEO_FAMILIES)):
        exact = ", ".join(f"**{x}**" if x in tested else x for x in having(kind, "exact"))
        refused = ", ".join(x for x in having(kind, "refused") if x in having("text", "exact"))
        lines.append(f"**Exact with {kind}s:** {exact}.")
        lines.append(f"**Refused with {kind}s,** though exact with text: {refused}.")
    return lines


def render(results: dict[str, dict[str, Verdict]]) -> str:
    groups = defaultdict(list)
    for family, verdicts in results.items():
        verdict, reason = verdicts["text"]
        groups[kind_of_refusal(reason) if verdict == "refused" else verdict].append(family)
    exact, unbuilt, unloaded = (groups.pop(verdict, []) for verdict in ("exact", "unbuilt", "unloaded"))
    refused = [family for families in groups.values() for family in families] + unloaded

    def row(name: str, types: set[str]) -> str:
        images = ([x for x in results if results[x]["image"].word == word] for word in ("exact", "refused"))
        counts = (len(types.intersection(each)) for each in (types, exact, refused, unbuilt, *images))
        return f"| {name} | {' | '.join(map(str, counts))} |"

    causal = results.keys() & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    table = [
        "| Model types | Tried | Exact | Refused | Default configuration does not build | With images: exact | "
        "With images: refused |\n|---|--:|--:|--:|--:|--:|--:|",
        row("With a causal language model class", causal),
        row("With only an image-text-to-text class", results.keys() - causal),
        row("All", set(results)),
    ]
    groups["the transformers Auto classes that the commands use cannot load them"] = unloaded
    lines = [
        f"The table counts the model types of transformers {transformers.__version__} that longspan trains exactly, "
        "and those that it refuses. Each `model_type` counts once, so a vision-language model and the language model "
        "inside it count as two.",
        "\n".join(table),
        "**Exact.** These model types train with the same gradients as the stock model. Those in bold are covered by "
        "the tests, and need no self-check: " + ", ".join(f"**{x}**" if x in FAMILIES else x for x in exact) + ".",
        *render_visuals(results),
        "**Refused.** The model types that longspan cannot train exactly are listed below, grouped by the reason.",
        "\n".join(
            f"- longspan refuses these model types because {kind}: {', '.join(families)}."
            for kind, families in sorted(groups.items())
            if families
        ),
        "**No verdict.** These model types could not be tried, because transformers cannot build them from their "
        "default configuration, or needs timm to do so. If you load a real checkpoint of one, longspan's self-check "
        f"accepts or refuses it: {', '.join(unbuilt)}.",
        "**Completed defaults.** transformers' default configurations of these model types do not run as they are. "
        "So `make families` tried them with the values that a real checkpoint would supply, which are in "
        f"`tools/defaults.py`: {', '.join(sorted(FILLED))}.",
    ]
    return "\n" + "\n\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="try only these model types, and do not write docs/models.md")
    asked = parser.parse_args().families
    if unknown := sorted(set(asked) - set(all_types())):
        parser.error(f"transformers has no text-generating model type called {', '.join(unknown)}")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import_module("longspan.engine.prepare")  # import it before forking, so that no child process has to
    results = {}
    for family in asked or all_types():
        start = time.perf_counter()
        results[family] = verdicts_on(family)
        said = [f"{kind}: {word} ({reason})" for kind, (word, reason) in results[family].items() if word != "none"]
        print(family, f"{time.perf_counter() - start:.0f} s", *said, sep="\t", flush=True)
    if faulty := [
        x for x, verdicts in results.items() if any(y.word in ("wrong", "crashed") for y in verdicts.values())
    ]:
        print(f"These types crashed, or were accepted but gave wrong gradients: {', '.join(faulty)}", file=sys.stderr)
    elif not asked:
        DOC.write_text(DOC.read_text().partition(MARK)[0] + MARK + render(results))
    return int(bool(faulty))


if __name__ == "__main__":
    sys.exit(main())
