"""Writes a code base as its model saw repositories in pretraining, and cuts it into rows between files or lines."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from longspan.batch.row import BadRow
from longspan.dataset.sources.code_base import CodeBase


class Form(NamedTuple):
    repository: str  # the token before the repository's name
    file: str  # the token before each file's path
    after_name: str = ""

    def opening(self, name: str) -> str:
        return f"{self.repository}{name}{self.after_name}" if self.repository else ""

    def heading(self, path: str, is_first: bool) -> str:
        return f"{self.file or ('' if is_first else chr(10))}{path}\n"


# The first form whose tokens the tokenizer has is used.
_FORMS = (
    Form("<|repo_name|>", "<|file_sep|>", "\n"),  # Qwen
    Form("<repo_name>", "<file_sep>"),  # StarCoder2, SmolLM2
    Form("<reponame>", "<filename>"),  # StarCoder, Granite
    Form("", "<|file_separator|>"),  # CodeGemma
    Form("", ""),
)


def form_of(tokenizer: PreTrainedTokenizerBase) -> Form:
    tokens = {"", *tokenizer.get_added_vocab()}
    return next(form for form in _FORMS if {form.repository, form.file} <= tokens)


def whole_text(code: CodeBase, form: Form) -> str:
    return form.opening(code.name) + "".join(form.heading(x, not at) + text for at, (x, text) in enumerate(code.files))


def pieces(code: CodeBase, form: Form, room: int, count: Callable[[str], int]) -> Iterator[str]:
    """Yield texts of at most `room` tokens, as `count` counts them, which together hold every file.

    A file is divided only if it does not fit a piece of its own. Each of its parts then stands under its path.
    """
    opening = form.opening(code.name)
    piece, used = "", 0
    for path, text in code.files:
        # The 1 allows for text that is tokenised differently once it follows other text.
        if piece and used + (size := count(later := form.heading(path, False) + text) + 1) <= room:
            piece, used = piece + later, used + size
            continue
        yield from filter(None, [piece])
        *full, piece = _parts(opening + form.heading(path, True), text, room, count)
        yield from full
        used = count(piece)
    yield piece


def _parts(head: str, text: str, room: int, count: Callable[[str], int]) -> Iterator[str]:
    """Cut a file after whole lines. Only a line that is longer than a piece is cut inside."""
    if (free := room - count(head)) < 4:
        raise BadRow(f"has a path that leaves no room for its file in a row ({head.strip()}). Raise --max_length")
    start, reach = 0, 32 * free  # in characters: more than fit, and few enough that a huge file takes linear time
    while start < len(text):
        stop = _line_end(text, start, start + reach)
        while (size := count(head + text[start:stop])) > room:
            if stop == start + 1:
                raise BadRow("has a character that does not fit a row beside its file's path. Raise --max_length")
            fitting = (stop - start) * free // (size - room + free)
            stop = _line_end(text, start, start + max(1, min(fitting, stop - start - 1)))
        yield head + text[start:stop]
        start = stop


def _line_end(text: str, start: int, stop: int) -> int:
    return len(text) if stop >= len(text) else text.rfind("\n", start, stop) + 1 or stop
