"""Tokenises a prompt: a question, its document and the earlier turns of the chat."""

from collections.abc import Sequence
from typing import NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.questions import check_length
from longspan.dataset.reading.messages import Conversation, Message
from longspan.evaluation.trained import Trained
from longspan.utils.errors import Refused

_TAIL = 64  # to find the token at which a document ends, only this many of its last characters are tokenised again


class Prompt(NamedTuple):
    ids: list[int]
    document_end: int = 0  # the number of leading tokens that every question about this document shares


def make_prompt(
    trained: Trained,
    question: str,
    document: str | None = None,
    history: Sequence[tuple[str, str]] = (),
    may_continue: bool = False,
) -> Prompt:
    """Tokenise `question`, after the (question, reply) pairs in `history`. `document` opens the first turn.

    With `may_continue`, a model without a chat template gets the bare text, to continue it.
    """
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
        # Join the document and the question as training does.
        ids = encode(f"{document}\n\n{first}" if document else first, *later)
        check_length(len(ids), trained.limit, trained.encoder)
        if not (document and (words := len(document.rstrip()))):
            return Prompt(ids)
        # White space at the document's end may merge into the question's first token, so it does not count as shared.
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
