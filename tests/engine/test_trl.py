"""TRL's trainers take the same steps on a prepared model as on the stock one."""

import copy
import os
import runpy

import pytest
import torch
import torch.distributed as dist
import trl
from datasets import Dataset
from peft import LoraConfig

import longspan
from longspan import Refused
from tests.engine.test_classifier import as_classifier
from tests.families import family_model
from tests.helpers import byte_tokenizer, tiny_model
from tests.ranks import in_group

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*untiled")]
TILE = 32
PROMPTS = [f"Lease {number}. " + "The notice is ninety days. " * (2 + number % 2) for number in range(6)]
PAIRS = [{"prompt": x, "chosen": " Ninety.", "rejected": f" It is {len(x)}."} for x in PROMPTS]
DATA = {
    "SFT": [{"prompt": x["prompt"], "completion": x["chosen"]} for x in PAIRS],
    "DPO": PAIRS,
    "KTO": [{"prompt": x["prompt"], "completion": x[y], "label": y == "chosen"} for x in PAIRS for y in list(x)[1:]],
    "Reward": [x | {"margin": at / 4} for at, x in enumerate(PAIRS)],
    "GRPO": [{"prompt": x} for x in PROMPTS],
    "Distillation": [{"prompt": x} for x in PROMPTS],
}
SETTINGS = {"GRPO": {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}}
SETTINGS |= {"Distillation": {"max_completion_length": 4}, "Reward": {"center_rewards_coefficient": 0.1}}


def first_letter(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def trainer_of(kind, model, folder, other=None, **changes):
    """Build a TRL trainer. `other` is the reference model or the teacher. Without `other`, an adapter is trained."""
    settings = {"per_device_train_batch_size": 2, "max_steps": 2, "learning_rate": 0.02, "optim": "sgd", "bf16": False}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    config = getattr(trl, f"{kind}Config")(str(folder), **settings | SETTINGS.get(kind, {}) | changes)
    more = {"teacher_model" if kind == "Distillation" else "ref_model": other} if other else {}
    more |= {"reward_funcs": first_letter} if kind == "GRPO" else {}
    if not other and not hasattr(model.config, "num_experts"):
        task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        more["peft_config"] = LoraConfig(r=4, target_modules="all-linear", task_type=task)
    rows = Dataset.from_list(DATA[kind])
    more |= {"eval_dataset": rows.select(range(3))} if "eval_strategy" in changes else {}
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model, args=config, train_dataset=rows, processing_class=byte_tokenizer(), **more
    )


def steps_of(trainer):
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    keys = ("loss", "grad_norm", "eval_loss", "num_tokens")
    log = [float(line[key]) for line in trainer.state.log_history for key in keys if key in line]
    return log, torch.cat([(x - before[name]).flatten() for name, x in trainer.model.state_dict().items()])


def assert_same_steps(got, want):
    assert got[0] == pytest.approx(want[0], rel=1e-4, abs=1e-5)
    assert (got[1] - want[1]).norm() <= 1e-3 * want[1].norm() > 0


def watched(model, seen, **settings):
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:-1].numel()))
    return longspan.prepare(model, tile_size=TILE, **settings)


def small(**changes):
    return tiny_model("llama", **{"vocab_size": 260, "initializer_range": 0.1} | changes)


@pytest.mark.parametrize(
    ("kind", "has_other"),
    [("SFT", False), ("DPO", False), ("DPO", True), ("KTO", False), ("GRPO", False), ("Distillation", True)],
)
def test_the_same_steps_and_no_layer_sees_more_than_a_tile(tmp_path, kind, has_other):
    other, seen = small(rms_norm_eps=0.01) if has_other else None, []
    wanted = steps_of(trainer_of(kind, small(), tmp_path, copy.deepcopy(other)))
    assert_same_steps(
        steps_of(trainer_of(kind, watched(small(), seen), tmp_path, other and watched(other, seen))), wanted
    )
    assert max(seen) == TILE


def test_a_reward_model(tmp_path):
    model, seen = as_classifier(small(), 1), []
    wanted = steps_of(trainer_of("Reward", copy.deepcopy(model), tmp_path, **EVALUATED))
    assert_same_steps(steps_of(trainer_of("Reward", watched(model, seen), tmp_path, **EVALUATED)), wanted)
    assert max(seen) == TILE


@pytest.mark.parametrize(("checkpoints", "passes"), [(True, 2), (False, 1)])
def test_with_gradient_checkpointing_no_layer_keeps_its_graph(tmp_path, checkpoints, passes):
    model, seen = longspan.prepare(small()), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: seen.append(1))
    trainer_of("SFT", model, tmp_path, max_steps=1, gradient_checkpointing=checkpoints).train()
    assert len(seen) == passes


def test_the_balance_loss_too(tmp_path):
    def experts():
        return family_model("qwen3_moe", vocab_size=260, router_aux_loss_coef=1.0, output_router_logits=True)

    wanted = steps_of(trainer_of("SFT", experts(), tmp_path))
    assert_same_steps(steps_of(trainer_of("SFT", watched(experts(), []), tmp_path)), wanted)


def test_the_rows_of_a_pair_share_their_prompt(tmp_path):
    totals = []
    for shares in (True, False):
        trainer_of("DPO", watched(small(), seen := [], share_prefix=shares), tmp_path, max_steps=1).train()
        totals.append(sum(seen))
    assert totals[0] < 0.62 * totals[1]


def test_the_grpo_example(model_folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend("examples")
    trainer = runpy.run_path("examples/grpo.py")["main"](str(model_folder), str(tmp_path))
    assert [line["grad_norm"] > 0 for line in trainer.state.log_history if "grad_norm" in line] == [True, True]


EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 1}


def _on_sequence_ranks(_, folder, size):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    group, seen, found = dist.new_subgroups(2)[0], [], []
    for kind in ("SFT", "DPO"):
        batch = {"per_device_train_batch_size": 4 // size}
        trainer = trainer_of(kind, watched(small(), seen, group=group), folder, **EVALUATED | batch)
        found.append(steps_of(longspan.share_batches(trainer)))
    with pytest.raises(Refused, match="share_batches"):
        trainer_of("SFT", watched(small(), seen, group=group), folder).train()
    assert max(seen) == TILE
    return [(log, change.tolist()) for log, change in found]


@pytest.mark.ranks
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.exhaustive
def test_on_sequence_ranks(tmp_path, size):
    wanted = [steps_of(trainer_of(kind, small(), tmp_path, **EVALUATED)) for kind in ("SFT", "DPO")]
    for found in in_group(size, _on_sequence_ranks, tmp_path, size):
        for (log, change), each in zip(found, wanted, strict=True):
            assert_same_steps((log, torch.tensor(change)), each)
