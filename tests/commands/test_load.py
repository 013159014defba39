"""`longspan.load`: many questions to one loaded model, against the stock model's replies."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

import longspan
from longspan import Refused
from tests.commands.test_infer import GREEDY, adapted, stock_reply
from tests.families import LONGROPE, family_model
from tests.helpers import SMOLLM, byte_tokenizer, stock_model

DOCUMENT = "".join(f"Clause {number}. Pay in {number**3} days.\n" for number in range(9))
FRAME = 20  # tokens: a turn's end, the blank line and the opening of the reply


class Cancelled(Exception):
    pass


def saved(folder, family, **changes):
    model = family_model(family, vocab_size=260, **changes).eval()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def cancel_at(count):
    calls = iter(range(count, -1, -1))

    def call(*_):
        if not next(calls):
            raise Cancelled

    return call


def test_many_questions_about_one_document(model_folder, train, tmp_path):
    checkpoint, pieces, progress = train(), [], []
    stock = adapted(model_folder, checkpoint)
    (path := tmp_path / "contract.md").write_text(DOCUMENT, "utf-16")
    with longspan.load(adapters=checkpoint, tile_size=100, **GREEDY) as model:
        assert (model.name, model.limit) == (str(checkpoint), 512)
        first = model.ask("How long?", file=path, on_text=pieces.append, on_progress=lambda *x: progress.append(x))
        second = model.ask("Who pays?", document=DOCUMENT, max_new_tokens=3)
        third = model.ask("Why?", document=DOCUMENT, history=[("How long?", first.response)])
        assert model.ask("Hi").response == stock_reply(stock, "Hi")
    assert "".join(pieces) == first.response == stock_reply(stock, f"{DOCUMENT}\n\nHow long?")
    assert second.response == stock_reply(stock, f"{DOCUMENT}\n\nWho pays?", count=3)
    assert third.response == stock_reply(stock, f"{DOCUMENT}\n\nHow long?", first.response, "Why?")
    assert first.reused_tokens == 0 and min(second.reused_tokens, third.reused_tokens) > len(DOCUMENT)
    assert progress[:3] == [(done, first.prompt_tokens) for done in (0, 100, 200)]
    assert progress[-1] == (first.prompt_tokens,) * 2
    with pytest.raises(Refused, match="is closed"):
        model.ask("Hi")
    model.close()


MORE = ["mistral", "llama4_text", "gemma4_text", "gpt_oss", "falcon_h1", "nemotron_h", "glm_moe_dsa", "qwen4_moe_text"]


@pytest.mark.parametrize(
    "family", ["gemma3_text", "qwen3_5_text", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in MORE)]
)
@pytest.mark.filterwarnings("ignore:A soft-cap")
@pytest.mark.slow
def test_windows_and_recurrent_states_go_back_to_the_end_of_the_document(family, tmp_path):
    """The document stays cached after a question of more tiles than the decoder can rewind, and a cancelled one."""
    stock = saved(tmp_path, family, **{"vocab_size_per_layer_input": 260} if family == "gemma4_text" else {})
    with longspan.load(tmp_path, tile_size=32, **GREEDY) as model:
        model.ask("And " * 40 + "how long?", document=DOCUMENT)
        with pytest.raises(Cancelled):
            model.ask("Or " * 40, document=DOCUMENT, on_progress=cancel_at(2))
        for question in ("Who?", "\nWhen?"):
            found = model.ask(question, document=DOCUMENT)
            assert found.response == stock_reply(stock, f"{DOCUMENT}\n\n{question}")
            assert found.prompt_tokens - found.reused_tokens <= len(question) + FRAME


@pytest.mark.parametrize("engine", ["tiled", "stock"])
@pytest.mark.parametrize(("callback", "kept"), [("on_progress", 32), ("on_text", len(DOCUMENT))])
def test_a_cancelled_reply_keeps_what_was_read(model_folder, engine, callback, kept):
    with longspan.load(model_folder, tile_size=32, engine=engine, **GREEDY) as model:
        with pytest.raises(Cancelled):
            model.ask("How long?", document=DOCUMENT, **{callback: cancel_at(callback == "on_progress")})
        found = model.ask("Who pays?", document=DOCUMENT)
    assert found.response == stock_reply(stock_model(model_folder), f"{DOCUMENT}\n\nWho pays?")
    assert found.reused_tokens >= kept if engine == "tiled" else found.reused_tokens == 0


def test_keys_of_a_cancelled_long_prompt_do_not_serve_a_short_one(tmp_path):
    """LongRoPE uses other frequencies for a long prompt, so its cached keys are wrong for a short prompt."""
    changes = {"original_max_position_embeddings": 128, "sliding_window": None, "initializer_range": 0.3}
    stock = saved(tmp_path, "phi3", rope_parameters=dict(LONGROPE), **changes)
    with longspan.load(tmp_path, tile_size=32, **GREEDY) as model:
        with pytest.raises(Cancelled):
            model.ask(DOCUMENT, on_progress=cancel_at(2))
        found = model.ask(DOCUMENT[:70])
    assert (found.response, found.reused_tokens) == (stock_reply(stock, DOCUMENT[:70]), 0)


def test_threads_take_turns_and_a_callback_cannot_ask(model_folder):
    questions, stock = ["How long?", "Who pays?", "When?", "Why?"], stock_model(model_folder)
    with longspan.load(model_folder, tile_size=32, **GREEDY) as model, ThreadPoolExecutor(4) as threads:
        with pytest.raises(Refused, match="middle of a reply"):
            model.ask("Hi", on_progress=lambda *_: model.ask("Ho"))
        found = list(threads.map(lambda x: model.ask(x, document=DOCUMENT).response, questions))
    assert found == [stock_reply(stock, f"{DOCUMENT}\n\n{question}") for question in questions]


def test_sampling_follows_the_seed_and_leaves_the_callers_generator(model_folder):
    options, before = {"temperature": 1.5, "max_new_tokens": 12}, torch.get_rng_state()
    with longspan.load(model_folder, **options) as model:
        first, second = model.ask("Hi").response, model.ask("Hi").response
    assert torch.equal(torch.get_rng_state(), before)
    assert longspan.infer(model=model_folder, prompt="Hi", **options)["response"] == first != second


def test_bad_questions_are_refused_and_the_model_goes_on(model_folder, tmp_path):
    cases = [
        ({"question": " "}, "is empty"),
        ({"document": "a", "file": "b.txt"}, "Keep one"),
        ({"document": tmp_path}, "its path as file"),
        ({"file": tmp_path / "none.txt"}, "There is no file"),
        ({"history": [{"role": "user", "content": "Hi"}]}, "Entry 1 of history"),
        ({"history": ["Hi", "Ho"]}, "Entry 1 of history"),
        ({"history": [("caf\udce9", "Yes.")]}, "not UTF-8"),
        ({"document": "x" * 600}, "limit of 512"),
        ({"max_new_tokens": 0}, "max_new_tokens cannot be 0"),
        ({"top_p": 2}, "top_p cannot be 2"),
    ]
    with longspan.load(model_folder, **GREEDY) as model:
        for arguments, message in cases:
            with pytest.raises(Refused, match=message):
                model.ask(**{"question": "Hi"} | arguments)
        assert model.ask("Hi").response == stock_reply(stock_model(model_folder), "Hi")


def test_what_load_cannot_do_is_refused(model_folder):
    with pytest.raises(Refused, match="Call `ask`"):
        longspan.load(model_folder, file="contract.md")
    with pytest.raises(Refused, match="longspan infer --sequence_parallel_size"):
        longspan.load(model_folder, sequence_parallel_size=2)
    torchrun = {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    with mock.patch.dict(os.environ, torchrun), pytest.raises(Refused, match="without torchrun"):
        longspan.load(model_folder)


@pytest.mark.cuda
@pytest.mark.parametrize("flags", [{}, {"offload_weights": True, "offload": "cpu"}], ids=["resident", "offloaded"])
def test_closing_frees_the_device_even_while_a_traceback_is_kept(model_folder, train, flags):
    checkpoint = train()
    wanted = stock_reply(adapted(model_folder, checkpoint), f"{DOCUMENT}\n\nWho?")
    with longspan.load(adapters=checkpoint, **GREEDY | flags) as model:  # what a process allocates only once
        model.ask("Hi")
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = longspan.load(adapters=checkpoint, **GREEDY | flags)
    assert model.ask("Who?", document=DOCUMENT).response == wanted
    with pytest.raises(Cancelled) as kept:
        model.ask("When?", document=DOCUMENT, on_text=cancel_at(0))
    assert torch.cuda.memory_allocated() - before > 10**6
    model.close()
    assert torch.cuda.memory_allocated() - before < 2 * 10**4  # the traceback still holds the prompt and last logits
    del kept
    gc.collect()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.hub
@pytest.mark.exhaustive
def test_real_weights_and_a_real_tokenizer():
    stock, tokenizer, history, pieces = stock_model(SMOLLM), AutoTokenizer.from_pretrained(SMOLLM), [], []
    with longspan.load(SMOLLM, tile_size=48, **GREEDY) as model:
        for question in ("When is clause 2 paid?", "用中文回答。"):
            pieces.clear()
            found = model.ask(question, document=DOCUMENT, history=history, on_text=pieces.append)
            first, *later = [*(text for pair in history for text in pair), question]
            wanted = stock_reply(stock, f"{DOCUMENT}\n\n{first}", *later, tokenizer=tokenizer)
            assert "".join(pieces) == found.response == wanted
            history.append((question, found.response))
    assert found.reused_tokens > len(tokenizer.encode(DOCUMENT))
