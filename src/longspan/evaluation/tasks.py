"""The tasks of `eval`. Each checks its input when built, before any weights load. The longest is in `answers.py`."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from longspan.batch.prefix_tree import Tokens
from longspan.batch.row import IGNORE, Row
from longspan.dataset.batches import in_parts
from longspan.dataset.formats.read import read_text
from longspan.dataset.load import load_data, short_names
from longspan.dataset.questions import asked_sources
from longspan.dataset.row_format import RowFormat
from longspan.dataset.rows import Rows
from longspan.dataset.sharing.calls import Call, SharingRules, plan_calls
from longspan.dataset.sharing.saving import shares
from longspan.dataset.visuals.vision import read_ahead
from longspan.engine.hf.embed_and_head import rope_class
from longspan.engine.tiled.heads import Logprobs
from longspan.evaluation.answers import Answers
from longspan.evaluation.documents import document_numbers
from longspan.evaluation.loaded import Loaded
from longspan.evaluation.needle import Haystack
from longspan.evaluation.reply import Reply, Sampling, reply
from longspan.evaluation.trained import Trained
from longspan.models.runner import holds_tree
from longspan.objectives.preferred import PreferredReplies
from longspan.options.evaluation import EvalOptions
from longspan.utils.errors import Failed, Refused

Report = Callable[[int], None]

_BINS, _NEEDLE_TOKENS, _LONGEST_NEEDLE = 16, 32, 8192


class Task(Protocol):
    size: int  # the total amount of work, in the unit in which `run` reports its progress
    prompts: list[int]  # the prompt hash of each data row that the task measures

    def run(self, loaded: Loaded, report: Report) -> dict[str, Any]: ...


class Loss:
    """Measures the loss on the tokens that training would count. It uses the training engine, so needs no KV cache."""

    def __init__(self, trained: Trained, _: EvalOptions, only: set[int] | None = None) -> None:
        sources, split = asked_sources(options := trained.blueprint.options)
        options = options.updated(dataset=sources, val_dataset=[])
        kind = PreferredReplies if trained.reads_preferences else RowFormat
        data = load_data(kind(options), trained.encoder, quiet=True, split=split)
        rows = data.found.kept
        self._rows = data.documents if only is None else rows.where(np.isin(rows.column("prompt"), list(only)))
        self.size = int(self._rows.lengths.sum())
        # A long text that was split into pieces counts as one row.
        origins = self._rows.records * 2**32 + self._rows.column("question")
        self.prompts = self._rows.column("prompt")[np.unique(origins, return_index=True)[1]].tolist()
        self._names = short_names(data.sources)
        documents = document_numbers(zip(self._rows.records.tolist(), map(_prompt_of, self._rows), strict=True))
        self._documents = {self._rows.place(at): document for at, document in enumerate(documents)}

    @torch.no_grad()
    def run(self, loaded: Loaded, report: Report) -> dict[str, Any]:
        longest = int(self._rows.lengths.max())
        width, done = math.ceil(longest / _BINS), 0
        sums = np.zeros((len(self._names), 2, _BINS))  # [data set, (loss sum, token count), position bin]
        by_row: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))  # loss sum, token count
        blueprint, rules = loaded.trained.blueprint, None
        if shares(blueprint.options):
            fits = partial(holds_tree, loaded.model, loaded.ranks)
            rules = SharingRules(fits, partial(rope_class, blueprint.source.text))
        for source in range(len(self._names)):
            for call in _calls(self._rows.where(self._rows.sources == source), rules):
                read_ahead([call.rows], loaded.ranks.size, loaded.ranks.rank)
                logprobs = blueprint.runner.run(loaded.model, call.documents, Logprobs(), call.batches).value
                bins = np.concatenate([1 + np.flatnonzero(row.labels[1:] != IGNORE) for row in call.documents]) // width
                each = -logprobs.cpu().double().numpy()
                sums[source] += [np.bincount(bins, x, _BINS) for x in (each, None)]
                for row, end in zip(call.documents, np.cumsum([x.trained for x in call.documents]), strict=True):
                    by_row[row.place] += each[end - row.trained : end].sum(), row.trained
                report(done := done + call.tokens)
        report(self.size)
        losses, counts = sums.sum(0).tolist()
        sets = {
            name: {"loss": total / count, "tokens": int(count)}
            for name, (total, count) in zip(self._names, sums.sum(2).tolist(), strict=True)
            if count
        }
        if not math.isfinite(loss := sum(losses) / sum(counts)):
            raise Failed("The loss is not finite. Avoid --torch_dtype float16, or use an earlier checkpoint.")
        by_position = [
            {"from": at * width, "to": min((at + 1) * width, longest) - 1, "tokens": int(count), "loss": total / count}
            for at, (total, count) in enumerate(zip(losses, counts, strict=True))
            if count
        ]
        whole = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": int(sum(counts))}
        rows = [
            {"source": place, "document": self._documents[place], "tokens": int(count), "loss": float(total / count)}
            for place, (total, count) in by_row.items()
        ]
        return whole | {"by_position": by_position, "by_set": sets, "by_row": rows}


class Needles:
    def __init__(self, trained: Trained, options: EvalOptions, _: set[int] | None = None) -> None:
        self.prompts: list[int] = []
        self._options, self._sampling = options, Sampling(options.max_new_tokens or _NEEDLE_TOKENS)
        most = trained.limit and trained.limit - self._sampling.max_new_tokens
        top = min(filter(None, [most, _LONGEST_NEEDLE]))
        self._lengths = sorted(set(options.needle_lengths)) or [top * quarter // 4 for quarter in range(1, 5)]
        if most is not None and self._lengths[-1] > most:
            raise Refused(
                f"A prompt of {self._lengths[-1]:,} tokens plus its reply is over the limit of {trained.limit:,}. "
                f"Use --needle_lengths up to {most}, or add --rope_scaling yarn --max_model_len N."
            )
        text = options.haystack and read_text(options.haystack, trained.blueprint.options.dataset_encoding)
        self._haystack, self._depths = Haystack(trained, text, self._lengths[-1]), sorted(set(options.needle_depths))
        self._haystack.check(self._lengths[0])
        self.size = sum(self._lengths) * len(self._depths) * options.needle_trials

    def run(self, loaded: Loaded, report: Report) -> dict[str, Any]:
        rows: list[dict[str, Any]] = []
        for length, depth, code, ids in self._haystack.needles(
            self._lengths, self._depths, self._options.needle_trials
        ):
            found = _fresh_reply(loaded, ids, self._sampling)
            is_found = code in found.response.replace(",", "")
            rows.append({"length": length, "depth": depth, "code": code, "found": is_found, **found._asdict()})
            report(sum(row["length"] for row in rows))
        grid = [
            [
                statistics.fmean(x["found"] for x in rows if (x["length"], x["depth"]) == (length, depth))
                for length in self._lengths
            ]
            for depth in self._depths
        ]
        accuracy = statistics.fmean(row["found"] for row in rows)
        return {"accuracy": accuracy, "lengths": self._lengths, "depths": self._depths, "grid": grid, "replies": rows}


TASKS: dict[str, Callable[[Trained, EvalOptions, set[int] | None], Task]] = {
    "loss": Loss,
    "answers": Answers,
    "needle": Needles,
}


def _prompt_of(row: Row) -> Tokens:
    """The tokens before the row's first label, or all of a row of plain text."""
    first = int((row.labels[1:] != IGNORE).argmax())
    return row.keys[: first + 1] if first else row.keys


def _calls(rows: Rows, rules: SharingRules | None) -> Iterator[Call]:
    for numbers in in_parts(rows, 1):
        yield from plan_calls([rows[at] for at in numbers], 1, 1, rules)[0]


def _fresh_reply(loaded: Loaded, ids: list[int], sampling: Sampling) -> Reply:
    """Reply from an empty KV cache, so that the time to the first token covers reading the whole prompt."""
    if loaded.decoder:
        loaded.decoder.forget()
    return reply(loaded, ids, sampling)
