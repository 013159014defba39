"""GRPO on one long prompt beside `sft` and TRL, and what GRPO and distillation teach a real model."""

import json
import random
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.data import TOKENIZER as MODEL
from benchmarks.memory import Bench, run_parts
from benchmarks.run import HERE, Measurement
from benchmarks.sharing import timed
from benchmarks.systems import GRPO_SYSTEMS
from benchmarks.traces import GIB, estimator_for
from examples.contracts import invent, write_folder, write_markdown

MOST_STEPS, LEAST_SPEED, MOST_MEMORY = 1.3, 15, 0.5
WARM_UP = 512


def step(bench: Bench, system: str, length: int) -> Measurement:
    """For `sft` every token is labelled. For GRPO the last token stands for the reply."""
    draw = random.Random(0)
    rows = [draw.choices(range(1, 20000), k=size + ("grpo" in system)) for size in (WARM_UP, length)]
    labels = [[-100] * (len(ids) - 1) + ids[-1:] if "grpo" in system else ids for ids in rows]
    return timed(bench, "bench", system, [{"input_ids": x, "labels": y} for x, y in zip(rows, labels, strict=True)], 1)


def against_sft(bench: Bench) -> Iterator[str]:
    sft, grpo = (step(bench, system, 16384) for system in ("longspan-small", "longspan-grpo-small"))
    yield f"16,384 tokens, --keep_layers 0: sft {sft.seconds:.1f} s and {sft.peak_mib:,.0f} MiB."
    yield f"GRPO {grpo.seconds:.1f} s and {grpo.peak_mib:,.0f} MiB: {grpo.seconds / sft.seconds:.2f} steps of sft."
    if grpo.seconds > MOST_STEPS * sft.seconds:
        yield f"Missed target: at most {MOST_STEPS} steps"


def against_trl(bench: Bench) -> Iterator[str]:
    yield "| System, 8,192 tokens | Step (s) | Peak (MiB) |\n|---|--:|--:|"
    found = {}
    for system in ("longspan-grpo", "longspan-grpo-small", "trl-grpo"):
        each = found[system] = step(bench, system, 8192)
        yield f"| {GRPO_SYSTEMS[system][0]} | {each.seconds:.1f} | {each.peak_mib:,.0f} |"
    theirs, is_met = found.pop("trl-grpo"), False
    for system, ours in found.items():
        speed, memory = theirs.seconds / ours.seconds, ours.peak_mib / theirs.peak_mib
        yield f"\n{system}: {speed:.1f} times TRL's speed, in {memory:.2f} of its memory."
        is_met |= speed >= LEAST_SPEED and memory <= MOST_MEMORY
    if not is_met:
        yield f"Missed target: {LEAST_SPEED} times the speed in {MOST_MEMORY} of the memory"


def traced(_: Bench) -> Iterator[str]:
    """Qwen3.5-9B with QLoRA, on a prompt of 262,144 tokens with 8 replies of 1,024."""
    import numpy as np

    from longspan.batch.row import Row
    from longspan.engine.hf.structure import sizes_of
    from longspan.engine.planner.trace import trace
    from longspan.engine.token_batch import TokenBatch
    from longspan.objectives.online import joined

    options = {"model": HERE / "shapes/qwen3.5-9b", "tuner_type": "qlora", "rlhf_type": "grpo", "rope_scaling": "yarn"}
    draw, estimator = np.random.default_rng(0), estimator_for(options | {"max_length": 2**18 + 1024}, 24 * GIB)
    prompt = draw.integers(20000, size=2**18, dtype=np.int32)
    rows = [Row(*joined(prompt, draw.integers(20000, size=1024, dtype=np.int32)), "") for _ in range(8)]
    stream = TokenBatch.from_rows(rows, [0] * 8).stream
    planned, config = estimator.at(len(stream)), estimator.blueprint.source.text
    assert planned.choice
    found = trace(estimator.spec, planned.choice.plan, len(stream), 4, stream=stream, logprobs=True)
    peak, sizes = estimator.weights.device + found.peak, sizes_of(config)
    cache = len(stream) * config.layer_types.count("full_attention") * 2 * sizes.kv_heads * sizes.head * 2
    yield f"Training, traced: {peak / GIB:.1f} GiB."
    yield f"`plan`: {planned.device / GIB:.1f} GiB, and {planned.host / GIB:.0f} on the host."
    yield f"Sampling, calculated: {estimator.weights.device / GIB:.1f} GiB and a KV cache of {cache / GIB:.1f}."
    if max(peak, estimator.weights.device + cache) > 24 * GIB or planned.shortage:
        yield "Missed target: fits 24 GiB"


def learning(bench: Bench) -> Iterator[str]:
    """GRPO on the example's contracts, rewarded by F1 with the answer. A quarter of the contracts are held out."""
    import longspan

    write_folder(folder := bench.scratch / "contracts")
    run = longspan.rlhf(
        rlhf_type="grpo",
        model=MODEL,
        dataset=folder,
        output_dir=bench.scratch / "grpo",
        reward_funcs="f1",
        max_completion_length=16,
        max_steps=30,
        gradient_accumulation_steps=8,
        split_dataset_ratio=0.25,
        eval_on_start=True,
    )
    lines = map(json.loads, (run.output_dir / "logging.jsonl").read_text().splitlines())
    before, *_, after = (line["eval_reward"] for line in lines if "eval_reward" in line)
    yield f"Held-out reward of sampled replies: {before:.2f} before GRPO, and {after:.2f} after 30 steps."
    if after <= before:
        yield "Missed target: the held-out reward rises"


def distilling(bench: Bench) -> Iterator[str]:
    """The teacher is the same model with one contract in its prompt. The held-out questions use other words."""
    import longspan

    (blocks, questions), path = invent(1), bench.scratch / "contract.md"
    write_markdown(blocks, path)
    trained = [
        *("Who is the supplier?", "Name the Supplier.", "Which company provides the services?"),
        *("What is the monthly fee?", "How much does the Client pay each month?", "State the monthly fee."),
        *("How long is the notice?", "How many days of written notice end it?", "State the notice period."),
        *("How long does the agreement run?", "For how many months does it run?", "State the agreement's term."),
    ]
    held = [
        ("Who supplies the services?", "What is the Supplier called?"),
        ("What does it cost a month?", "How high is the fee?"),
        ("How much notice must a party give?", "What notice is needed to end the agreement?"),
        ("What is the length of the agreement?", "How many months does the contract last?"),
    ]
    rows = [{"question": x, "answer": answer} for both, (_, answer) in zip(held, questions, strict=True) for x in both]
    run = longspan.rlhf(
        rlhf_type="gkd",
        model=MODEL,
        dataset=[{"teacher_prompt": path.name, "question": question} for question in trained],
        media_dir=bench.scratch,
        output_dir=bench.scratch / "gkd",
        max_completion_length=24,
        max_steps=40,
        gradient_accumulation_steps=4,
        beta=0,
        learning_rate=1e-3,
    )

    def right(name: str, records: list[dict[str, str]], **model: Any) -> int:
        flags = {"tasks": "answers", "max_new_tokens": 32, "output_dir": bench.scratch / name}
        return round(len(rows) * longspan.evaluate(val_dataset=records, **flags, **model)["answers"]["answer_match"])

    with_document = right("teacher", [row | {"document": path.read_text()} for row in rows], model=MODEL)
    before, after = right("before", rows, model=MODEL), right("after", rows, adapters=run.checkpoint)
    yield f"Right of {len(rows)} held-out questions, without the document: {before} before, and {after} after."
    yield f"The teacher, with the document: {with_document}."


if __name__ == "__main__":
    parts = (against_sft, against_trl, traced, learning, distilling)
    sys.exit(run_parts({part.__name__: part for part in parts}, __doc__))
