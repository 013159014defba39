"""Tokenises a prompt: a question, its document and the earlier turns of the chat."""

from collections.abc import Sequence
from typing import NamedTuple

from longspan.batch.row import BadRow
from longspan.batch.visual import Visual
from longspan.dataset.encode import Asked
from longspan.dataset.formats.read import Document
from longspan.dataset.questions import check_length
from longspan.dataset.reading.messages import Conversation, Message
from longspan.dataset.visuals.media import followed_by
from longspan.evaluation.trained import Trained
from longspan.utils.errors import Refused

_TAIL = 64  # to find the token at which a document ends, only this many of its last characters are tokenised again


class Prompt(NamedTuple):
    ids: list[int]
    document_end: int = 0  # the number of leading tokens that every question about this document shares
    visuals: tuple[Visual, ...] = ()


def make_prompt(
    trained: Trained,
    question: str,
    about: Document,
    history: Sequence[tuple[str, str]] = (),
    may_continue: bool = False,
) -> Prompt:
    """Tokenise `question`, after the (question, reply) pairs in `history`. The document `about` opens the first turn.

    With `may_continue`, a model without a chat template gets the bare text, to continue it.
    """
    first, *later = [*(text for pair in history for text in pair), question]
    document, is_plain = about.text, may_continue and trained.encoder.continues_text and not about.media

    def encode(*turns: str) -> Asked:
        messages: list[Message] = [
            {"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(turns)
        ]
        return trained.encoder.asked(turns[0] if is_plain else Conversation(messages, [], media=about.media))

    try:
        for text in (document, first, *later):
            text.encode()
        # Join the document and the question as training does.
        ids, visuals = encode(followed_by(document, first) if document else first, *later)
        check_length(len(ids), trained.limit, trained.encoder)
        if not (document and (words := len(document.rstrip()))):
            return Prompt(ids)
        # White space at the document's end may merge into the question's first token, so it does not count as shared.
        start = 0 if visuals else max(words - _TAIL, 0)
        asked, bare = encode(followed_by(document[start:], first), *later).ids, encode(document[start:words]).ids
    except UnicodeEncodeError:
        raise Refused(
            "The prompt has bytes that are not UTF-8. Set the terminal to UTF-8, or put the text in a --file."
        ) from None
    except BadRow as error:
        raise Refused(f"The prompt {error}.") from None
    shared = next((at for at, (x, y) in enumerate(zip(asked, bare, strict=False)) if x != y), len(bare))
    end = max(len(ids) - len(asked) + shared - 1, visuals[-1].tokens.stop if visuals else 0)
    return Prompt(ids, end, visuals)
