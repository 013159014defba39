"""GRPO and distillation, against TRL's own losses on the stock model and the same sampled replies."""

import json
import pickle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import longspan
from longspan import Failed, Refused
from longspan.engine.generation.decoder import Decoder
from longspan.objectives.actor import Actor
from longspan.objectives.grpo_loss import advantages_of, total_rewards
from longspan.options.schema import RlhfOptions
from longspan.train.optim.optimizer import Optimizer
from tests.families import family_model
from tests.helpers import byte_tokenizer, read_log, relative_error, stock_model, with_lora, write_jsonl
from tests.ranks import on_ranks

DOCUMENT = "The lease runs for 3 years. " * 3
ASKED = {"How long?": "3 years.", "Who pays the rent?": "The tenant."}
REWARDS = """
def odd(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]

def later(completions, **_):
    later.calls = getattr(later, "calls", 0) + 1
    return [{"ok": 1.0}["ok" if later.calls < 3 else "broken"] * len(x[0]["content"]) for x in completions]
"""


def saved_model(folder, family="llama", seed=0):
    """A model whose every 8th token ends a reply, so that replies differ in length, and an adapter that is not zero."""
    model = family_model(family, vocab_size=260)
    torch.manual_seed(seed)
    for parameter in model.parameters() if seed else ():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = list(range(3, 260, 8))
    for part in (model, byte_tokenizer()):
        part.save_pretrained(folder)
    with_lora(model).save_pretrained(folder / "adapter")
    return folder


@pytest.fixture
def grpo(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"document": DOCUMENT, "questions": [*ASKED], "answers": [*ASKED.values()]}]
    )
    return {
        "model": saved_model(tmp_path / "model"),
        "dataset": rows,
        "output_dir": tmp_path / "run",
        "rlhf_type": "grpo",
        "reward_funcs": f"{tmp_path}/rewards.py:odd",
        "num_generations": 4,
        "max_completion_length": 7,
        "max_steps": 1,
        "learning_rate": 1e-2,
        "gradient_accumulation_steps": 8,
        "tile_size": 32,
        "torch_dtype": "float32",
        "logging_steps": 1,
        "report_to": "none",
        "add_version": False,
    }


def spied(options):
    """Train, and return the last step's prompts and replies, and each update's trainable weights and gradients."""
    sampled, updates, sample, step = [], [], Actor.sample, Optimizer.step

    def sampling(actor, prompts, number):
        sampled[:] = zip([x.ids for x in prompts], replies := sample(actor, prompts, number), strict=True)
        return replies

    def stepping(optimizer, number):
        trained = optimizer.masters
        gradients = {name: x.grad.cpu().clone() for name, x in trained.items() if x.grad is not None}
        updates.append(({name: x.detach().cpu().clone() for name, x in trained.items()}, gradients))
        return step(optimizer, number)

    with mock.patch.object(Actor, "sample", sampling), mock.patch.object(Optimizer, "step", stepping):
        longspan.rlhf(**options)
    return sampled, updates


def stock_with(options, weights):
    model = stock_model(options["model"])
    if options.get("tuner_type") != "full":
        model = PeftModel.from_pretrained(model, options["adapters"], is_trainable=True, torch_device="cpu")
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model.eval()


def reply_logits(model, sampled):
    """Return [replies, longest reply, vocabulary] with one row of the stock model at a time, and the padded replies."""
    rows = [model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] for prompt, reply in sampled]
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(rows, batch_first=True), pad([torch.tensor(x) for _, x in sampled], batch_first=True, padding_value=-100)


def assert_same(options, model, loss, gradients):
    loss.backward()
    wanted = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    assert read_log(options["output_dir"])[-1]["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-6)
    assert relative_error(gradients, wanted) < 1e-4


def check_grpo(options, sampled, updates):
    from trl import GRPOConfig, GRPOTrainer

    given, count = RlhfOptions(**options), options.get("num_iterations", 1)

    def logprobs(model):
        logits, ids = reply_logits(model, sampled)
        return (logits / 0.9).log_softmax(-1).gather(2, ids.clamp(min=0).unsqueeze(2)).squeeze(2), ids

    with torch.no_grad():
        (reference, ids), (old, _) = (logprobs(stock_with(options, updates[at][0])) for at in (0, -count))
    rewards = torch.tensor([float(sum(reply) % 5) for _, reply in sampled]).view(-1, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    mask = ids >= 0
    assert len({len(reply) for _, reply in sampled}) > 1
    if given.overlong_filter:
        mask &= torch.tensor([[reply[-1] % 8 == 3 or reply[-1] == 258] for _, reply in sampled])
    model, kind = stock_with(options, updates[-1][0]), given.loss_type or "grpo"
    trainer = mock.MagicMock(
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs(model)[0], torch.zeros_like(old), None),
        args=SimpleNamespace(
            delta=None, steps_per_generation=1, use_bias_correction_kl=GRPOConfig.use_bias_correction_kl
        ),
        accelerator=mock.MagicMock(num_processes=1, gather=lambda x: x, reduce=lambda x, **_: x),
        **dict.fromkeys(["use_vllm", "_entropy_bonus_enabled", "aux_loss_enabled"], False),
        **{"top_entropy_quantile": 1, "off_policy_mask_threshold": None, "current_gradient_accumulation_steps": 1},
        **{"beta": options.get("beta", 0.04), "loss_type": kind, "max_completion_length": 7},
        **{"epsilon_low": given.epsilon, "epsilon_high": given.epsilon_high or given.epsilon},
        importance_sampling_level=given.importance_sampling_level,
    )
    inputs = {"prompt_ids": ids[:, :0], "prompt_mask": mask[:, :0], "completion_ids": ids, "completion_mask": mask}
    inputs |= {"advantages": advantages.flatten(), "num_items_in_batch": mask.sum().float()}
    inputs |= {"ref_per_token_logps": reference, "old_per_token_logps": old}
    assert_same(options, model, GRPOTrainer._compute_loss(trainer, model, inputs), updates[-1][1])


def from_adapter(options, **changes):
    return options | {"adapters": options["model"] / "adapter", "max_steps": 2} | changes


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"loss_type": "dapo", "epsilon": 0.02, "epsilon_high": 0.04, "overlong_filter": True, "beta": 0},
        {"loss_type": "dr_grpo", "importance_sampling_level": "sequence", "epsilon": 0.01},
        pytest.param({"loss_type": "bnpo"}, marks=pytest.mark.exhaustive),
        {"loss_type": "cispo", "epsilon_high": 1.02, "tuner_type": "full", "adapters": None},
    ],
    ids=lambda changes: changes.get("loss_type", "grpo"),
)
def test_grpo_has_trls_loss_and_gradients(grpo, changes):
    options = from_adapter(grpo, num_iterations=2, **changes)
    check_grpo(options, *spied(options))


MECHANISMS = ["gemma3_text", "qwen3_5_text", "qwen3_moe", "glm_moe_dsa", "gpt_oss"]
FAMILIES = [MECHANISMS[1], *(pytest.param(x, marks=pytest.mark.exhaustive) for x in MECHANISMS if x != MECHANISMS[1])]


def check_distillation(options, sampled, updates):
    from trl.experimental.gkd import GKDTrainer

    tokenizer = byte_tokenizer()

    def prompt(text):
        return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]

    by_prompt = {tuple(prompt(asked)): prompt(f"{DOCUMENT}\n\n{asked}") for asked in ASKED}
    own = [(prompt(x), tokenizer.encode(f"{y}<|im_end|>", add_special_tokens=False)) for x, y in ASKED.items()]
    model, rows = stock_with(options, updates[-1][0]), sampled or own
    teacher = (
        stock_model(options["teacher_model"]) if "teacher_model" in options else stock_with(options, updates[0][0])
    )
    with torch.no_grad():
        theirs, _ = reply_logits(teacher, [(by_prompt[tuple(asked)], reply) for asked, reply in rows])
    ours, labels = reply_logits(model, rows)
    loss = GKDTrainer.generalized_jsd_loss(ours, theirs, labels, beta=options.get("beta", 0.5))
    loss += options.get("sft_alpha", 0) * torch.nn.functional.cross_entropy(ours.flatten(0, 1), labels.flatten())
    assert_same(options, model, loss, updates[-1][1])


@pytest.fixture
def gkd(grpo, tmp_path):
    (tmp_path / "lease.txt").write_text(DOCUMENT)
    rows = [{"teacher_prompt": "lease.txt", "question": asked, "answer": answer} for asked, answer in ASKED.items()]
    options = {name: value for name, value in grpo.items() if name not in ("reward_funcs", "num_generations")}
    return options | {
        "rlhf_type": "gkd",
        "dataset": write_jsonl(tmp_path / "taught.jsonl", rows),
        "lmbda": 1,
        "output_dir": tmp_path / "taught",
    }


@pytest.mark.parametrize(
    "changes", [{"beta": 0}, {"beta": 1, "lmbda": 0, "sft_alpha": 0.3, "teacher_model": True}], ids=str
)
def test_distillation_has_trls_loss_and_gradients(gkd, tmp_path, changes):
    options = from_adapter(gkd, **changes)
    if "teacher_model" in changes:
        options["teacher_model"] = saved_model(tmp_path / "teacher", "qwen3", seed=1)
    check_distillation(options, *spied(options))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_each_mechanism(grpo, gkd, tmp_path, family, device):
    model = saved_model(tmp_path / family, family)
    for options, check in ((grpo, check_grpo), (gkd, check_distillation)):
        options = from_adapter(options | {"model": model})
        check(options, *spied(options))


@pytest.mark.parametrize("changes", [{}, {"offload_weights": True, "offload": "cpu"}], ids=str)
@pytest.mark.cuda
def test_on_a_gpu(grpo, gkd, tmp_path, changes):
    teacher = {"teacher_model": saved_model(tmp_path / "teacher", seed=1)} if changes else {}
    for options, check in ((grpo, check_grpo), (gkd | teacher, check_distillation)):
        options = from_adapter(options, **changes)
        check(options, *spied(options))


def both_spied(*every):
    return pickle.dumps([spied(options) for options in every])  # as bytes, since tensors do not outlive their process


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("llama", 2),
        *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in [("llama", 1), *((x, 2) for x in MECHANISMS)]),
    ],
)
@pytest.mark.ranks
def test_on_two_ranks(grpo, gkd, tmp_path, family, size):
    model = saved_model(tmp_path / family, family)
    layout = {"model": model, "sequence_parallel_size": size, "gradient_accumulation_steps": 4 * size}
    every = [from_adapter(options | layout) for options in (grpo, gkd)]
    first, second = map(pickle.loads, on_ranks(2, both_spied, *every))
    for options, check, (sampled, updates), other in zip(
        every, (check_grpo, check_distillation), first, second, strict=True
    ):
        assert sampled == other[0]
        check(options, sampled, updates)


def test_a_document_is_read_once_for_sampling_and_once_for_training(grpo):
    with mock.patch.object(Decoder, "read", autospec=True, side_effect=Decoder.read) as read:
        longspan.rlhf(**grpo | {"beta": 0})
    assert read.call_count == 1 and read_log(grpo["output_dir"])[0]["computed_share"] < 0.4


@pytest.mark.slow
def test_a_run_resumes_exactly_validates_by_reward_and_logs_its_replies(grpo, tmp_path, capsys):
    options = from_adapter(grpo, max_steps=3, save_steps=1, log_completions=True, val_dataset=grpo["dataset"])
    options |= {"reward_funcs": [options["reward_funcs"], "f1", "format"], "reward_weights": [1, 2, 3]}
    whole = longspan.rlhf(**options)
    assert "a reply in step 1 (reward" in capsys.readouterr().out
    assert whole.best_metric == max(x["eval_reward"] for x in read_log(whole.output_dir, "eval_reward"))
    log, replies = read_log(whole.output_dir), (whole.output_dir / "completions.jsonl").read_text()
    assert log[0]["kl"] == 0 < log[2]["kl"] and "rewards/f1/mean" in log[0]
    assert np.mean([json.loads(x)["reward"] for x in replies.splitlines()[:8]]) == pytest.approx(log[0]["reward"])
    (options["model"] / "adapter").rename(tmp_path / "gone")
    again = longspan.rlhf(resume_from_checkpoint=whole.output_dir / "checkpoint-1", output_dir=tmp_path / "again")
    got, want = (load_file(x.checkpoint / "adapter_model.safetensors") for x in (again, whole))
    assert all(torch.equal(got[name], want[name]) for name in want)
    assert replies.endswith((again.output_dir / "completions.jsonl").read_text())


def test_a_rewards_fault_stops_the_run_with_the_row_and_a_checkpoint(grpo):
    options = grpo | {"reward_funcs": grpo["reward_funcs"].replace(":odd", ":later"), "max_steps": 5}
    with pytest.raises(Failed, match=r"later raised KeyError.*rewards.py line \d+.*rows.jsonl line 1 question"):
        longspan.rlhf(**options)
    assert (grpo["output_dir"] / "checkpoint-1").is_dir()


def test_rewards_get_the_rows_columns_in_python_and_as_ms_swifts_classes(grpo, tmp_path):
    plugin = (
        "from swift.plugin import ORM, orms\nclass Long(ORM):\n    def __call__(self, completions, solution, **_):\n"
    )
    plugin += "        return [len(x) * 0 + y['worth'] for x, y in zip(completions, solution)]\norms['long'] = Long\n"
    (tmp_path / "plugin.py").write_text(plugin)
    write_jsonl(grpo["dataset"], [{"messages": [{"role": "user", "content": "Hi"}], "solution": {"worth": 7}}])
    seen = []

    def mine(prompts, **_):
        seen.append(prompts[0])
        return [None] * len(prompts)

    longspan.rlhf(**grpo | {"reward_funcs": ["long", mine], "external_plugins": tmp_path / "plugin.py", "beta": 0})
    (line,) = read_log(grpo["output_dir"])
    assert seen == [[{"role": "user", "content": "Hi"}]] and "rewards/mine/mean" not in line
    assert (line["reward"], line["frac_reward_zero_std"], line["grad_norm"]) == (7, 1, 0)


def test_advantages_are_per_prompt_and_none_is_not_zero():
    scores = np.array([[[1, 4], [3, np.nan], [np.nan, np.nan], [5, 4]], [[0.1, 0]] * 4])
    rewards = total_rewards(scores, np.array([1, 0.5]))
    np.testing.assert_equal(rewards, [[3, 5, np.nan, 7], [0.1] * 4])
    for options, first in (({}, -1), ({"scale_rewards": "none"}, -2), ({"advantage_estimator": "rloo"}, -3)):
        wanted = [[first, 0, 0, -first], [0] * 4]
        np.testing.assert_allclose(advantages_of(rewards, RlhfOptions(**options)), wanted, rtol=1e-3)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"temperature": 0}, "would be the same"),
        ({"gradient_accumulation_steps": 6}, "not a multiple of --num_generations"),
        ({"reward_weights": [1, 2]}, "2 values for 1 rewards"),
        ({"reward_funcs": "acuracy"}, "no score called acuracy"),
        ({"reward_funcs": None, "dataset": [{"prompt": "Hi"}]}, "has no answer, so its replies cannot be rewarded"),
        ({"max_completion_length": 100000}, "rope_scaling"),
        ({"engine": "stock"}, "Leave out --engine stock"),
        ({"rlhf_type": "gkd"}, "nothing to learn"),
        ({"rlhf_type": "gkd", "beta": 2}, "--beta cannot be 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_before_anything_is_written(grpo, changes, said):
    with pytest.raises(Refused, match=said):
        longspan.rlhf(**grpo | changes)
    assert not grpo["output_dir"].exists()


@pytest.mark.slow
def test_data_and_plan_count_the_replies(grpo):
    options = {name: value for name, value in grpo.items() if name not in ("output_dir", "report_to")}
    found = longspan.data(**options)
    assert found["samples"][0]["text"].endswith("⟦(a sampled reply)<|im_end|>⟧")
    planned = longspan.plan(**options | {"max_completion_length": 100})
    assert (planned["max_length"], planned["rows_per_step"]) == (found["longest"] - 18 + 100, 2)
