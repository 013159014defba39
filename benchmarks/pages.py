"""Rows of page images: the tower's memory as pages are added, a step against the stock model's, and many questions.

The model is a small Qwen3-VL with random weights and LoRA on its decoder. Each measured step has a process of its own.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import numpy as np
import torch

from benchmarks.memory import Bench, run_parts
from benchmarks.traces import GIB, estimator_for
from longspan.batch.row import IGNORE, Row
from longspan.batch.visual import Visual

Found = TypeVar("Found")

IMAGE, QUESTION, MIB = 1, 32, 2**20
TOWER = {"depth": 4, "hidden_size": 256, "intermediate_size": 1024, "num_heads": 4, "deepstack_visual_indexes": [1]}
DECODER = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 704, "vocab_size": 8000, "head_dim": 64}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2}
DECODER |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]}}


class Step(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak: int  # resident bytes of the process
    loss: float


def page(number: int, start: int, side: int) -> Visual:
    """A page of `side` x `side` tokens, whose random pixels are made when they are asked for."""
    layout = {"image_grid_thw": np.array([[1, 2 * side, 2 * side]])}

    def load() -> dict[str, Any]:
        return layout | {"pixel_values": np.random.default_rng(number).random((4 * side**2, 1536), np.float32)}

    return Visual("image", number, range(start, start + side**2), layout, load)


def questions(pages: int, side: int, count: int = 1) -> list[Row]:
    """Rows with the same pages, and a labelled question each."""
    document = np.tile([2, *[IMAGE] * side**2], pages)
    visuals = tuple(page(number, number * (side**2 + 1) + 1, side) for number in range(pages))
    rows = [np.append(document, np.random.default_rng(x).integers(3, 8000, QUESTION)) for x in range(count)]
    labels = [np.where(np.arange(len(ids)) < len(document), IGNORE, ids) for ids in rows]
    return [Row(x.astype(np.int32), y.astype(np.int32), "", visuals=visuals) for x, y in zip(rows, labels, strict=True)]


def stepper(engine: str, trains_tower: bool = False, layers: int = 4, **flags: Any) -> Callable[[list[Row]], float]:
    """Return a function that runs the forward and backward pass of rows, as `longspan sft` does."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForImageTextToText

    from longspan.engine.tiled.heads import CrossEntropy
    from longspan.models.runner import choose_runner
    from longspan.options.schema import SftOptions

    torch.manual_seed(0)
    parts = {"text_config": DECODER | {"num_hidden_layers": layers}, "vision_config": TOWER | {"out_hidden_size": 256}}
    stock = AutoModelForImageTextToText.from_config(AutoConfig.for_model("qwen3_vl", image_token_id=IMAGE, **parts))
    model = get_peft_model(stock, LoraConfig(target_modules=r".*language_model.*_proj")).train()
    stock.model.visual.requires_grad_(trains_tower)
    runner = choose_runner(SftOptions(dataset="unread", engine=engine, **flags))
    runner.attach(model)

    def step(rows: list[Row]) -> float:
        loss = runner.run(model, rows, CrossEntropy(sum(row.trained for row in rows)), [0] * len(rows)).value
        loss.backward()
        return loss.item()

    return step


def timed(engine: str, pages: int, count: int = 1, **flags: Any) -> Step:
    from longspan.utils.devices import peak_memory, unfragmented

    with unfragmented(torch.device("cpu"), frugal=True):
        step, rows = stepper(engine, **flags), questions(pages, 12, count)
        step(questions(1, 12))
        started, cpu = time.perf_counter(), time.process_time()
        loss = step(rows)
        return Step(time.perf_counter() - started, time.process_time() - cpu, peak_memory(torch.device("cpu")), loss)


def tower_peak(pages: int, trains: bool) -> int:
    """The most bytes of tensors that are allocated while the tower's stage runs. The store is on disk."""
    from longspan.engine.planner.meter import Meter
    from longspan.engine.tiled.tower import TiledTower

    peaks = []

    def metered(run: Callable[..., Any]) -> Callable[..., Any]:
        def measured(*args: Any) -> Any:
            with Meter() as meter:
                found = run(*args)
            peaks.append(meter.peak)
            return found

        return measured

    with mock.patch.multiple(TiledTower, forward=metered(TiledTower.forward), backward=metered(TiledTower.backward)):
        stepper("tiled", trains, layers=1, offload="disk", tile_size=1024)(questions(pages, 8))
    return max(peaks)


def alone(function: Callable[[], Found]) -> Found:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def growth(_: Bench) -> Iterator[str]:
    yield "| Tower | 8 pages (MiB) | 256 pages (MiB) | Growth |\n|---|--:|--:|--:|"
    for trains in (False, True):
        few, many = (tower_peak(pages, trains) for pages in (8, 256))
        yield f"| {'trained' if trains else 'frozen'} | {few / MIB:.1f} | {many / MIB:.1f} | {many / few - 1:.1%} |"
        if many > 1.1 * few:
            yield "Missed target: at most 10%"


def against_stock(_: Bench) -> Iterator[str]:
    stock = alone(partial(timed, "stock", 64))
    one, many = (alone(partial(timed, "tiled", 64, count, keep_layers=0)) for count in (1, 16))
    yield "| 64 pages of 144 tokens | Step (s) | CPU time (s) | Peak (MiB) | Loss |\n|---|--:|--:|--:|--:|"
    for name, x in {"Stock model with checkpointing": stock, "longspan": one, "longspan, 16 questions": many}.items():
        yield f"| {name} | {x.seconds:.1f} | {x.cpu_seconds:.1f} | {x.peak / MIB:,.0f} | {x.loss:.4f} |"
    if one.seconds >= stock.seconds or one.peak > stock.peak / 2:
        yield "Missed target: less time than the stock model, in at most half its memory"
    if many.seconds > 1.3 * one.seconds:
        yield "Missed target: 16 questions in at most 1.3 times one row's time"


def traced(_: Bench) -> Iterator[str]:
    """Qwen3.5-9B with QLoRA on a GPU of 24 GiB. The decoder is traced, and the tower's share is by formula."""
    from longspan.engine.planner.tower import VisualSizes, tower_memory

    text = estimator_for({"model": Path(__file__).parent / "shapes/qwen3.5-9b", "tuner_type": "qlora"}, 24 * GIB)
    estimator = replace(text, visuals=VisualSizes(1, 1000, 1000))
    planned, tower = estimator.at(256 * 1002), tower_memory(estimator.spec.model, estimator.visuals)
    yield "256 pages of 1,000 tokens, with --lora_rank 64 --tile_size 4096 --offload cpu:"
    yield from (f"- {name}: {size / GIB:.2f} GiB" for name, size in planned.parts.items() if size)
    yield f"Device {planned.device / GIB:.1f} GiB, CPU memory {planned.host / GIB:.0f} GiB."
    yield f"The tower's peak is {tower.peak / GIB:.2f} GiB. The features take {256_000 * tower.features / GIB:.1f} GiB."
    if planned.shortage:
        yield "Missed target: fits 24 GiB"


if __name__ == "__main__":
    sys.exit(run_parts({"growth": growth, "stock": against_stock, "traced": traced}, __doc__))
