"""The systems under test. `python -m benchmarks.systems JOB.json` runs one job and writes its result beside it.

Every system trains LoRA on all linear layers, without dropout, with AdamW, on the same rows, one row per step.
Each imports only what it needs, because imports count in a process's resident memory.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from longspan.utils.devices import is_out_of_memory, peak_memory, unfragmented

LEARNING_RATE = 1e-5
REPLIES, REPLY_TOKENS = 8, 32  # of GRPO


@dataclass(frozen=True)
class Job:
    system: str
    model: str  # a folder
    rows: str  # JSONL of input_ids; the first row is a warm-up
    device: str
    dtype: str
    lora_rank: int
    tile_size: int
    alst_mlp_tile: int
    alst_loss_tile: int
    scratch: str
    ranks: int = 1
    rows_per_step: int = 1  # of longspan

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    def read_rows(self) -> list[dict[str, list[int]]]:
        return [json.loads(line) for line in Path(self.rows).read_text().splitlines()]


class Step(NamedTuple):
    seconds: float
    loss: float
    comm_share: float | None = None


def longspan_sft(job: Job, **options: Any) -> list[Step]:
    return longspan_auto(job, tile_size=job.tile_size, offload="none", **options)


def longspan_auto(job: Job, command: str = "sft", **options: Any) -> list[Step]:
    """The real command, timed by its own log."""
    import longspan

    result = getattr(longspan, command)(
        model=job.model,
        dataset=[job.rows],
        torch_dtype=job.dtype,
        max_length=max(
            len(row["input_ids"]) if "input_ids" in row else sum(map(len, row.values())) for row in job.read_rows()
        ),
        lora_rank=job.lora_rank,
        lora_dropout=0,
        learning_rate=LEARNING_RATE,
        num_train_epochs=1,
        gradient_accumulation_steps=job.rows_per_step,
        dataset_shuffle=False,
        logging_steps=1,
        output_dir=job.scratch,
        **options,
    )
    lines = map(json.loads, (result.output_dir / "logging.jsonl").read_text().splitlines())
    return [Step(line["step_time"], line["loss"], line.get("comm_share")) for line in lines]


def longspan_dpo(job: Job, **options: Any) -> list[Step]:
    """Each step is charged its part of the reference's pass, loading included."""
    from longspan.train.reference import ReferenceJob

    run, seconds = ReferenceJob.run, []

    def timed(*arguments: Any) -> Any:
        start, found = _now(job), run(*arguments)
        seconds.append(_now(job) - start)
        return found

    with mock.patch.object(ReferenceJob, "run", timed):
        steps = longspan_auto(job, "rlhf", dataset_cache_dir=job.scratch + "-cache", **options)
    return [step._replace(seconds=step.seconds + seconds[0] / len(steps)) for step in steps]


def stock(job: Job, checkpoints: bool = True) -> list[Step]:
    model = _checkpointed_model(job, checkpoints)
    return _train(job, model, lambda ids, labels: model(input_ids=ids, labels=labels, use_cache=False).loss)


def alst(job: Job) -> list[Step]:
    """DeepSpeed's Arctic Long Sequence Training on one device: checkpointing, a tiled MLP and a tiled loss."""
    os.environ["DS_ACCELERATOR"] = job.device
    model = _checkpointed_model(job)
    summed_loss = tile_as_alst(job, model)
    return _train(
        job, model, lambda ids, labels: summed_loss(labels[:, 1:], input_ids=ids) / (labels[:, 1:] >= 0).sum()
    )


def tile_as_alst(job: Job, model: Any) -> Callable[..., torch.Tensor]:
    """Tile the MLPs, and return `summed_loss(targets, **inputs)`. Inputs beyond the last target have no loss."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

    lm = model.get_base_model()

    def tiled_mlp(mlp: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        return TiledMLP.apply(type(mlp).forward, mlp, x, math.ceil(x.shape[1] / job.alst_mlp_tile), [])

    def shard_loss(head: torch.nn.Module, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(head(hidden).float(), targets, reduction="sum")

    def summed_loss(targets: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        hidden = lm.model(**inputs, use_cache=False).last_hidden_state[:, : targets.shape[1]]
        shards = math.ceil(targets.numel() / job.alst_loss_tile)
        return TiledFusedLogitsLoss.apply(shard_loss, lm.lm_head, hidden, targets, None, shards, [], "sum")

    for layer in lm.model.layers:
        layer.mlp.forward = partial(tiled_mlp, layer.mlp)
    return summed_loss


def trl(job: Job) -> list[Step]:
    """`SFTTrainer` with its defaults, which include checkpointing and a chunked loss."""
    from trl import SFTConfig, SFTTrainer

    return _trl_steps(job, SFTTrainer, SFTConfig, _base_model(job), job.read_rows())


def trl_dpo(job: Job, prepared_with: dict[str, Any] | None = None) -> list[Step]:
    """`DPOTrainer` with its defaults: the reference is the model without its adapter, and runs in each step."""
    from trl import DPOConfig, DPOTrainer

    model = _base_model(job)
    if prepared_with is not None:
        import longspan

        longspan.prepare(model, **prepared_with)
    words = ({key: "".join(f" {x}" for x in ids if x) for key, ids in row.items()} for row in job.read_rows())
    rows = [{key.removesuffix("_ids"): text for key, text in row.items()} for row in words]  # TRL adds the end again
    return _trl_steps(job, DPOTrainer, DPOConfig, model, rows)


def arbitrary(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs between replies, so that every group trains."""
    return [float(sum(ids) % 7) for ids in completion_ids]


def longspan_grpo(job: Job, **options: Any) -> list[Step]:
    rewards = {"rlhf_type": "grpo", "reward_funcs": [arbitrary], "beta": 0, "max_completion_length": REPLY_TOKENS}
    return longspan_auto(replace(job, rows_per_step=REPLIES), "rlhf", **rewards, **options)


def trl_grpo(job: Job, is_prepared: bool = False) -> list[Step]:
    """`GRPOTrainer` with a batch of 1 and accumulation, as long rows need."""
    from trl import GRPOConfig, GRPOTrainer

    model = _base_model(job)
    if is_prepared:
        import longspan

        longspan.prepare(model)
    rows = [{"prompt": " ".join(map(str, row["input_ids"][:-1]))} for row in job.read_rows()]
    sizes = {"num_generations": REPLIES, "gradient_accumulation_steps": REPLIES, "max_completion_length": REPLY_TOKENS}

    def config(max_length: None, **settings: Any) -> Any:
        return GRPOConfig(**settings, **sizes, beta=0, shuffle_dataset=False)

    return _trl_steps(job, partial(GRPOTrainer, reward_funcs=arbitrary), config, model, rows)


def _trl_steps(
    job: Job, kind: Callable[..., Any], config: Callable[..., Any], model: Any, rows: list[dict[str, Any]]
) -> list[Step]:
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, TrainerCallback

    marks = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            marks.append(_now(job))

        on_step_end = on_train_begin

    settings = config(
        output_dir=job.scratch,
        max_length=None,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        train_sampling_strategy="sequential",
        use_cpu=job.device == "cpu",
        bf16=job.dtype == "bfloat16",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    numbers = Tokenizer(models.WordLevel({"end": 0} | {str(x): x for x in range(1, model.config.vocab_size)}, "end"))
    numbers.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=numbers, eos_token="end")
    trainer = kind(
        model,
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=_lora(job),
        callbacks=[Clock()],
    )
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return [Step(stop - start, loss) for (start, stop), loss in zip(pairwise(marks), losses, strict=True)]


SYSTEMS: dict[str, tuple[str, Callable[[Job], list[Step]]]] = {
    "longspan": ("longspan, tiles of fixed size", longspan_sft),
    "longspan-auto": ("longspan, defaults", longspan_auto),
    "longspan-small": ("longspan, `--keep_layers 0`", partial(longspan_auto, keep_layers=0)),
    "longspan-2GiB": ("longspan, `--device_memory 2GiB`", partial(longspan_auto, device_memory="2GiB")),
    "longspan-8GiB": ("longspan, `--device_memory 8GiB`", partial(longspan_auto, device_memory="8GiB")),
    "longspan-apart": ("longspan, `--share_prefix false`", partial(longspan_auto, share_prefix=False)),
    "alst": ("DeepSpeed ALST", alst),
    "stock": ("transformers + PEFT", stock),
    "plain": ("transformers + PEFT, no checkpointing", partial(stock, checkpoints=False)),
    "trl": ("TRL SFTTrainer", trl),
}
DPO_SYSTEMS: dict[str, tuple[str, Callable[[Job], list[Step]]]] = {
    "longspan-dpo": ("`longspan rlhf`, defaults", longspan_dpo),
    "longspan-dpo-small": ("`longspan rlhf --keep_layers 0`", partial(longspan_dpo, keep_layers=0)),
    "trl-dpo": ("TRL DPOTrainer", trl_dpo),
    "trl-dpo-prepared": ("TRL DPOTrainer on a prepared model", partial(trl_dpo, prepared_with={})),
}
GRPO_SYSTEMS: dict[str, tuple[str, Callable[[Job], list[Step]]]] = {
    "longspan-grpo": ("`longspan rlhf`, defaults", longspan_grpo),
    "longspan-grpo-small": ("`longspan rlhf --keep_layers 0`", partial(longspan_grpo, keep_layers=0)),
    "trl-grpo": ("TRL GRPOTrainer", trl_grpo),
    "trl-grpo-prepared": ("TRL GRPOTrainer on a prepared model", partial(trl_grpo, is_prepared=True)),
}


def _base_model(job: Job) -> torch.nn.Module:
    from transformers import AutoModelForCausalLM

    arguments = {"dtype": job.dtype, "attn_implementation": "sdpa", "use_kernels": False}
    return AutoModelForCausalLM.from_pretrained(job.model, **arguments).to(job.device)


def _lora(job: Job) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=job.lora_rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def _checkpointed_model(job: Job, checkpoints: bool = True) -> Any:
    from peft import get_peft_model

    model = _base_model(job)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)  # every rank must start from the same adapters
    # Adapters in the model's dtype are the fastest and smallest setting.
    return get_peft_model(model, _lora(job), autocast_adapter_dtype=False).train()


def _train(job: Job, model: torch.nn.Module, loss_of: Callable[..., torch.Tensor]) -> list[Step]:
    """On several ranks, `loss_of` gives this rank's share of the row's mean loss."""
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE)
    steps = []
    for row in job.read_rows():
        start = _now(job)
        loss = loss_of(*(torch.tensor([row[name]], device=job.device) for name in ("input_ids", "labels")))
        loss.backward()
        if job.ranks > 1:
            loss = loss.detach()
            _sum_over_ranks([p.grad for p in trained])
            _sum_over_ranks([loss])
        optimizer.step()
        optimizer.zero_grad()
        steps.append(Step(_now(job) - start, loss.item()))
    return steps


def _sum_over_ranks(tensors: list[torch.Tensor]) -> None:
    """In place, and in one collective."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    torch.distributed.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def _now(job: Job) -> float:
    if job.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def run_job(job: Job, system: Callable[[Job], list[Step]]) -> dict[str, Any]:
    """The steps after the warm-up and this process's peak memory, or that memory ran out."""
    try:
        steps = system(job)[1:]
        return {"steps": steps, "peak_bytes": peak_memory(torch.device(job.device))}
    except Exception as error:
        if not (is_out_of_memory(error) or is_out_of_memory(error.__cause__ or error)):
            raise
        return {"failure": "out of memory"}


def main(path: Path) -> None:
    job = Job(**json.loads(path.read_text()))
    # The peers get the allocator's settings that `sft` chooses for itself when it has the room.
    with nullcontext() if job.system.startswith("longspan") else unfragmented(torch.device(job.device), frugal=False):
        result = run_job(job, (SYSTEMS | DPO_SYSTEMS | GRPO_SYSTEMS)[job.system][1])
    path.with_suffix(".result").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
