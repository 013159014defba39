"""A prepared sequence classifier has the stock model's logits, loss and gradients."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS
from transformers import AutoModelForSequenceClassification

import longspan
from longspan import Refused
from tests.families import family_model
from tests.helpers import assert_match, random_ids, step, tiled, tiny_model, with_lora
from tests.ranks import in_group

PAD = 1
# Full attention, learned positions, a window with sinks and experts, latent and linear attention, a vision tower, and
# sparse attention.
MECHANISMS = ["llama", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_5", "gemma3", "qwen4_text"]
LABELS = {
    "classes": (3, torch.tensor([2, 0, 1, 1])),
    "several": (2, torch.tensor([[1.0, 0], [0, 0], [1, 1], [0, 1]])),
    "number": (1, torch.tensor([0.5, -1, 2, 0])),
}


def as_classifier(lm, classes=3):
    config = copy.deepcopy(lm.config)
    config.num_labels, config.get_text_config().pad_token_id = classes, PAD
    model = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    model.base_model.load_state_dict(lm.base_model.state_dict())
    return model.train()


def batch_of(side, labels=LABELS["classes"][1], device="cpu"):
    """Rows that share a document. One is a prefix of the others, and one ends in a real token with the padding's id."""
    document, ends = random_ids(33).clamp(min=2), [[5, 6, 7, 8], [], [9, PAD], [5, PAD, 4]]
    rows = [torch.cat([document, torch.tensor(end, dtype=torch.long)]) for end in ends]
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, side)
    batch = {"input_ids": pad_sequence(rows, True, PAD, side), "attention_mask": mask, "labels": labels}
    return {name: x.to(device) for name, x in batch.items()}


@pytest.mark.parametrize("family", MECHANISMS)
def test_each_mechanism(family, device):
    model, batch = as_classifier(family_model(family)).to(device), batch_of("right", device=device)
    assert_match(step(tiled(model, 8), **batch), step(model, **batch, use_cache=False))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", LABELS)
def test_each_loss_with_an_adapter(kind, side):
    classes, labels = LABELS[kind]
    model, batch = with_lora(as_classifier(tiny_model(), classes), task_type="SEQ_CLS"), batch_of(side, labels)
    prepared, seen = tiled(model, 8), []
    prepared.get_base_model().score.register_forward_pre_hook(lambda _, x: seen.append(len(x[0])))
    with torch.no_grad():
        inputs = {name: x for name, x in batch.items() if name != "labels"}
        torch.testing.assert_close(prepared(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert sum(seen) == 4
    assert_match(step(prepared, **batch), step(model, **batch))


def test_an_unlisted_family_is_checked_by_its_language_model():
    model = as_classifier(tiny_model("starcoder2"))
    assert type(model.config) in CLASSIFIERS
    assert_match(step(tiled(model, 8), **batch_of("left")), step(model, **batch_of("left")))


def test_a_token_of_the_padding_or_of_another_document_is_never_scored():
    model, batch = tiled(as_classifier(tiny_model()), 8), batch_of("right")
    with pytest.raises(Refused, match="packed documents"):
        model(input_ids=random_ids(1, 6), position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]))
    with pytest.raises(Refused, match="predicts no tokens"):
        longspan.token_logprobs(model, batch["input_ids"], labels=batch["input_ids"])
    for pad in (0, None):
        model.config.pad_token_id = pad
        with pytest.raises(Refused, match="attention_mask hides"):
            model(**batch)


def _on_ranks(device):
    for family in ("llama", "qwen3_5"):
        model, batch = as_classifier(family_model(family)).to(device), batch_of("right", device=device)
        prepared = tiled(model, 4, group=torch.distributed.group.WORLD)
        assert_match(step(prepared, **batch), step(model, **batch, use_cache=False))


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_on_two_ranks():
    in_group(2, _on_ranks)
