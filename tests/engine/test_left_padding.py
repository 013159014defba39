"""Rows with unequal left padding share their document, if the model's positions are relative."""

import pytest
import torch

from longspan.engine.hf.structure import layers_of
from longspan.engine.hf.support import FAMILIES
from tests.families import LONGROPE, family_model
from tests.helpers import assert_match, batch_of, gradients, random_ids, step, tiled

DOCUMENT, QUESTIONS = 35, (3, 7, 4)
QUICK = ("llama", "gpt2", "qwen3_5_text", "qwen4_text")
CASES = [pytest.param(x, {}, marks=[] if x in QUICK else [pytest.mark.exhaustive]) for x in FAMILIES]
CASES += [("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40})]
CASES += [("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16})]


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_the_stock_gradients_from_one_pass_over_the_document(family, changes):
    rows = [torch.cat([random_ids(DOCUMENT), random_ids(size, seed=size)]) for size in QUESTIONS]
    labels = [row.where(torch.arange(len(row)) >= DOCUMENT, -100) for row in rows]
    model, batch, seen = family_model(family, **changes), batch_of(zip(rows, labels, strict=True), "left"), []
    prepared = tiled(model, 8)
    with torch.no_grad(), layers_of(prepared)[0].register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[1])):
        prepared(**batch)
    assert sum(seen) == DOCUMENT * (len(rows) if family == "gpt2" else 1) + sum(QUESTIONS)
    # Each row is alone, as sparse attention would count the padding in its blocks, but at its positions in the batch.
    total, width = 0.0, DOCUMENT + max(QUESTIONS)
    for ids, own in zip(rows, labels, strict=True):
        positions, inputs = torch.arange(width - len(ids), width)[None], {"input_ids": ids[None], "labels": own[None]}
        loss = model(**inputs, position_ids=positions, use_cache=False).loss * (len(ids) - DOCUMENT) / sum(QUESTIONS)
        loss.backward()
        total += loss.item()
    assert_match(step(prepared, **batch), (total, gradients(model)))
