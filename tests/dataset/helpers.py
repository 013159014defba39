import itertools

from tests.helpers import byte_tokenizer

TOKENIZER = byte_tokenizer()
END = "<|im_end|>"
LEASE = 'Clause 1. 租期为三年。\u2028Café access is "shared"; notice is 90 days.'


def trained(row, tokenizer=TOKENIZER):
    runs = itertools.groupby(row.labels.tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


def with_turn(record, index, **changes):
    record["messages"][index] |= changes
    return record


def decoded(row, tokenizer=TOKENIZER):
    return tokenizer.decode(row.ids.tolist())


def turns(*texts):
    """Return the texts as ChatML renders them, as alternating user and assistant messages."""
    roles = itertools.cycle(["user", "assistant"])
    return "".join(f"<|im_start|>{role}\n{text}{END}\n" for text, role in zip(texts, roles, strict=False))
