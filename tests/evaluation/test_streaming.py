import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from longspan.evaluation.streaming import Stream
from tests.helpers import byte_tokenizer


def llama_2_like():
    """It marks a space as ▁, drops the first one, and spells unknown characters in bytes."""
    symbols = ["<s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({x: at for at, x in enumerate(symbols)}, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def streamed(tokenizer, ids):
    pieces = []
    stream = Stream(tokenizer, pieces.append)
    for tokens in [[[1, 2]], *([token] for token in ids)]:
        stream.put(torch.tensor(tokens))
    stream.end()
    return pieces


@pytest.mark.parametrize("make", [byte_tokenizer, llama_2_like])
@pytest.mark.parametrize("text", ["aaaaa", "a a  a\na", "あいう🙂ไทย a", "a<s> a"])
def test_each_character_arrives_with_its_last_token(make, text):
    tokenizer = make()
    pieces = streamed(tokenizer, ids := tokenizer.encode(text, add_special_tokens=False))
    assert "".join(pieces) == tokenizer.decode(ids, skip_special_tokens=True)
    assert len(pieces) == len(ids)
    assert max(len(piece.strip()) for piece in pieces) == 1


def test_a_reply_that_is_cut_inside_a_character_is_streamed_as_it_is_returned():
    tokenizer = byte_tokenizer()
    assert streamed(tokenizer, tokenizer.encode("aあ", add_special_tokens=False)[:-1]) == ["a", "", "", "\ufffd"]
