"""A prepared model as its callers see it."""

import copy
import inspect

import pytest
import torch
from peft import IA3Config, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, DynamicCache, Trainer, TrainingArguments

import longspan
from longspan import Refused
from tests.helpers import assert_match, random_ids, reference, step, tiled, tiny_config, tiny_model, with_lora

IDS = random_ids(1, 12)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_prepare_works_in_place_and_unprepare_undoes_it(lora):
    model = tiny_model(lora=lora).eval()
    lm = model if lora is None else model.get_base_model()
    state, signature, attributes = model.state_dict(keep_vars=True), inspect.signature(lm.forward), set(vars(lm))
    logits, reply = model(IDS).logits, model.generate(input_ids=IDS, max_new_tokens=4, do_sample=False)

    assert longspan.prepare(longspan.prepare(model, tile_size=3), tile_size=5) is model
    assert [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()] == [(k, id(v)) for k, v in state.items()]
    assert inspect.signature(lm.forward) == signature
    assert model(IDS, labels=IDS).logits is None
    assert len(model(IDS, labels=IDS, return_dict=False)) == 1
    assert torch.equal(model(IDS).logits, logits)
    assert torch.equal(model.generate(input_ids=IDS, max_new_tokens=4, do_sample=False), reply)

    assert longspan.unprepare(model) is model
    assert set(vars(lm)) == attributes
    assert not lm.model._forward_pre_hooks
    assert torch.equal(model(IDS, labels=IDS).logits, logits)


def test_a_deep_copy_trains_itself_and_can_be_unprepared_alone():
    model = tiled(tiny_model(), 5)
    twin = copy.deepcopy(model)
    twin(IDS, labels=IDS).loss.backward()
    assert all(parameter.grad is not None for parameter in twin.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())
    longspan.unprepare(twin)
    assert twin(IDS, labels=IDS).logits is not None
    assert model(IDS, labels=IDS).logits is None


def test_a_model_that_shares_the_config_stays_stock():
    model = tiny_model()
    other = type(model)(model.config)
    expected = other(IDS).logits
    loss = longspan.prepare(model, tile_size=5)(IDS, labels=IDS).loss
    assert torch.equal(other(IDS).logits, expected)
    loss.backward()


def test_adapters_added_after_prepare():
    results = []
    for model in (tiled(tiny_model(), 5), tiny_model()):
        torch.manual_seed(1)
        results.append(step(with_lora(model), input_ids=IDS, labels=IDS))
    assert_match(*results)


def test_gradient_hooks_fire_once():
    stock = tiny_model(tie_word_embeddings=True)
    model, calls = tiled(stock, 3), []
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda _, name=name: calls.append(name))
    assert_match(step(model, input_ids=IDS, labels=IDS), reference(stock, [(IDS[0], IDS[0])]))
    assert sorted(calls) == sorted(dict(model.named_parameters()))


def trainer_log(model, folder, **arguments):
    rows = [random_ids(length, seed=length).tolist() for length in (31, 9, 17, 25, 12, 40, 6)]

    def collate(batch):
        longest = max(len(row["input_ids"]) for row in batch)

        def padded(name, filler):
            return torch.tensor([row[name] + [filler] * (longest - len(row[name])) for row in batch])

        labels = padded("labels", -100)
        return {"input_ids": padded("input_ids", 0), "attention_mask": padded("input_ids", -1) >= 0, "labels": labels}

    data = [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in rows]
    settings = TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=3, num_train_epochs=2, learning_rate=0.05,
        optim="sgd", logging_steps=1, eval_strategy="epoch", save_strategy="no", report_to=[], disable_tqdm=True,
        use_cpu=torch.cuda.device_count() != 1, **arguments,
    )  # fmt: skip
    trainer = Trainer(model, settings, collate, train_dataset=data, eval_dataset=data[:3])
    trainer.train()
    return [
        line[key] for line in trainer.state.log_history for key in ("loss", "grad_norm", "eval_loss") if key in line
    ]


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_trainer_logs_the_same_losses_and_gradient_norms(tmp_path, lora, checkpointing):
    model = tiny_model(lora=lora)
    got = trainer_log(tiled(model, 8), tmp_path, gradient_checkpointing=checkpointing)
    assert len(got) == 10
    assert got == pytest.approx(trainer_log(model, tmp_path), rel=1e-5)


def test_trainer_in_bf16_then_unprepare_under_its_wrapper(tmp_path):
    stock = tiny_model(initializer_range=0.05)
    model = tiled(stock, 8)
    assert trainer_log(model, tmp_path, bf16=True) == pytest.approx(trainer_log(stock, tmp_path, bf16=True), rel=0.01)
    ids = IDS.to(model.device)
    assert longspan.unprepare(model)(ids, labels=ids).logits is not None
    assert longspan.prepare(model)(ids, labels=ids).logits is None


def test_trainers_neftune_is_refused(tmp_path):
    with pytest.raises(Refused, match="NEFTune"):
        trainer_log(tiled(tiny_model(), 8), tmp_path, neftune_noise_alpha=5)


def with_loss_function(model):
    model.loss_function = lambda logits, **_: logits.sum()
    return model


def with_replaced_forward(model):
    model.forward = lambda **kwargs: type(model).forward(model, **kwargs)
    return model


def with_own_forward(model):
    model.__class__ = type("Custom", (type(model),), {"forward": lambda self, **kwargs: None})
    return model


def without_head(model):
    model.get_output_embeddings = lambda: None
    return model


PROMPT = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
UNSUPPORTED = {
    "bidirectional": lambda: tiny_model("llama", is_causal=False),
    "Qwen2Model": lambda: tiny_model().model,
    "Custom": lambda: with_own_forward(tiny_model()),
    "loss_function": lambda: with_loss_function(tiny_model()),
    "no output embeddings": lambda: without_head(tiny_model()),
    "replaced this model's forward": lambda: with_replaced_forward(tiny_model()),
    "IA3": lambda: get_peft_model(tiny_model("llama"), IA3Config(task_type="CAUSAL_LM")),
    "PROMPT_TUNING": lambda: get_peft_model(tiny_model(), PROMPT),
    "activated LoRA": lambda: tiny_model(lora={"alora_invocation_tokens": [1, 2]}),
    "Linear": lambda: torch.nn.Linear(2, 2),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_cannot_run_exactly_is_refused_by_name(name):
    model = UNSUPPORTED[name]()
    with pytest.raises(Refused, match=name):
        longspan.prepare(model)
    assert not hasattr(model, "_longspan")


@pytest.mark.parametrize(
    "setting", [{"tile_size": 0}, {"tile_size": 2.5}, {"offload": "tape"}, {"attn_impl": "x"}, {"group": 1}]
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(Refused, match=next(iter(setting))):
        longspan.prepare(tiny_model(), **setting)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"past_key_values": DynamicCache()}, "past_key_values"),
        ({"logits_to_keep": 3}, "logits_to_keep"),
        ({"attention_mask": torch.ones(1, 1, 12, 12)}, "padding mask"),
        ({"attention_mask": torch.zeros(1, 12)}, "every token"),
        ({"attention_mask": torch.arange(12)[None] < 9}, r"labels\[0, 10\]"),
        ({"labels": IDS + 97}, "below 97"),
        ({"labels": IDS[:, :5]}, r"\(1, 5\)"),
        ({"input_ids": None}, "exactly one"),
        ({"input_ids": IDS.to("meta")}, "DataParallel"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 12])}, "position_ids"),
    ],
)
def test_bad_calls_are_refused(batch, message):
    with pytest.raises(Refused, match=message):
        tiled(tiny_model(), 5)(**{"input_ids": IDS, "labels": IDS} | batch)


def test_training_past_the_engine_is_loud():
    model = tiled(tiny_model(), 5)
    with pytest.raises(Refused, match="output_hidden_states"):
        model.model(IDS, output_hidden_states=True)
    with pytest.warns(UserWarning, match="untiled"):
        model(IDS)
    with torch.no_grad(), pytest.warns(UserWarning, match="untiled.*token_logprobs"):
        model.eval()(IDS)
    with pytest.warns(UserWarning, match="untiled.*use_cache=False"):
        assert model.model(IDS).past_key_values.get_seq_length() == 12


def test_attention_that_ignores_the_interface_is_refused():
    model = longspan.prepare(AutoModelForCausalLM.from_config(tiny_config()), tile_size=5)
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(Refused, match="Layer 1 called"):
        model(IDS, labels=IDS)


def test_changes_between_forward_and_backward_are_loud():
    model = tiled(tiny_model(lora={"lora_dropout": 0.1}), 5)
    loss = model(IDS, labels=IDS).loss
    model.eval()
    with pytest.raises(Refused, match="mode or adapters changed"):
        loss.backward()

    loss = model(IDS, labels=IDS).loss
    with torch.no_grad():
        next(parameter for parameter in model.parameters() if parameter.requires_grad).add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()

    loss = model(IDS, labels=IDS).loss
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        loss.backward()
