"""A question, its document and the turns before it, as the tokens that a reply follows."""

from collections.abc import Sequence
from typing import NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.questions import check_length
from longspan.dataset.reading.messages import Conversation, Message
from longspan.evaluation.trained import Trained
from longspan.utils.errors import Refused

_TAIL = 64  # characters of a document that stand for it, so that finding its end does not tokenise all of it again


class Prompt(NamedTuple):
    ids: list[int]
    document_end: int = 0  # how many of them any other question about the document begins with


def make_prompt(
    trained: Trained,
    question: str,
    document: str | None = None,
    history: Sequence[tuple[str, str]] = (),
    may_continue: bool = False,
) -> Prompt:
    """With `may_continue`, a model without a chat template is given the bare text."""
    first, *later = [*(text for pair in history for text in pair), question]
    is_plain = may_continue and trained.encoder.continues_text

    def encode(*turns: str) -> list[int]:
        messages: list[Message] = [
            {"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(turns)
        ]
        return trained.encoder.prompt(turns[0] if is_plain else Conversation(messages, []))

    try:
        for text in (document or "", first, *later):
            text.encode()
        # Joined as a row's document and question are in training.
        ids = encode(f"{document}\n\n{first}" if document else first, *later)
        check_length(len(ids), trained.limit)
        if not (document and (words := len(document.rstrip()))):
            return Prompt(ids)
        # White space after the last word may be one token with the start of a question.
        start = max(words - _TAIL, 0)
        asked, bare = encode(f"{document[start:]}\n\n{first}", *later), encode(document[start:words])
    except UnicodeEncodeError:
        raise Refused(
            "The prompt has bytes that are not UTF-8. Set the terminal to UTF-8, or put the text in a --file."
        ) from None
    except BadRow as error:
        raise Refused(f"The prompt {error}.") from None
    shared = next((at for at, (x, y) in enumerate(zip(asked, bare, strict=False)) if x != y), len(bare))
    return Prompt(ids, max(len(ids) - len(asked) + shared - 1, 0))
