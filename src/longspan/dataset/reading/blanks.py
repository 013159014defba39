"""Refuses rows with a missing part: a question without its document, or a document without its question."""

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.clues import QUESTIONS, Doubt, documents_in, plain_text_in
from longspan.dataset.reading.columns import DROPPED
from longspan.dataset.reading.fields import Fields
from longspan.dataset.reading.values import is_blank, names_document

_OF_QUESTIONS = (*keys.QUESTION_SETS, *keys.QUESTION_LISTS, *keys.QUESTIONS, *keys.ANSWERS, *keys.TURNS)


def check_parts(fields: Fields, document: str | None, asked: str | None) -> None:
    """Refuse an answer whose document or question is empty. It would teach the model to make answers up."""
    fields.clues.shown |= {QUESTIONS, documents_in(document or "")}
    if document:
        _check_is_text(fields, document)
    blanks = [key for key, value in fields.given.items() if is_blank(value)]
    if asked == "instruction":
        blanks = [key for key in blanks if key not in (*keys.BESIDE_INSTRUCTION, "text")]
    has_document, has_question, has_input = (not is_blank(fields.left.get(x or "")) for x in (document, asked, "input"))
    # `input` is the document beside a question, and the question beside a document.
    lacks_document = not (has_document or (has_input and has_question))
    lacks_question = not (has_question or (has_input and has_document))
    for key in blanks:
        problem = (
            f"has an empty `{fields.name(key)}`, so the model would have to answer without it. "
            f"Fill it in, or if no row needs it drop it with {fields.flag({key: DROPPED})}"
        )
        if key in keys.DOCUMENTS and lacks_document:
            if key not in keys.PLAIN:
                raise BadRow(problem)
            fields.clues.doubts.append(Doubt(problem, needed=plain_text_in(key), barred=documents_in(key)))
        elif (key in keys.QUESTIONS and lacks_question) or (key == "input" and not (has_document and has_question)):
            raise BadRow(problem)


def check_plain(fields: Fields) -> None:
    """Refuse plain text or tokens that look like a class-labelled row, or a document that lost its question.

    Such a document would be trained on in full, and its loss would outweigh many short answers.
    """
    key = fields.taken[0]
    if "labels" not in fields.taken and (label := next((x for x in keys.CLASSES if x in fields.left), None)):
        as_reply = f"To have the model reply with it, add {fields.flag({label: 'answer'})}. " * (key != "input_ids")
        raise BadRow(
            f"has {fields.shown(label)} beside its text, which looks like a class. To train a classifier, add "
            f"--task_type seq_cls. {as_reply}To train on the text itself, drop it with {fields.flag({label: DROPPED})}"
        )
    if key == "input_ids":
        return
    _check_is_text(fields, key)
    fields.clues.shown.add(plain_text_in(key))
    lost = next((x for x in _OF_QUESTIONS if x in fields.given and x not in fields.left), None)
    problem = (
        f"has a `{fields.name(key)}` and {f'an empty `{fields.name(lost)}`' if lost else 'no question'}, so all of it "
        "would be trained as plain text. Add its question and answer, or train on such texts with `longspan pt`"
    )
    # A lone `text` or `content` key is the usual form of a corpus, so it needs no check against other rows.
    if lost or key == "document":
        fields.clues.doubts.append(Doubt(problem, needed=lost and QUESTIONS, barred=documents_in(key)))


def _check_is_text(fields: Fields, key: str) -> None:
    if names_document(fields.given[key]):
        raise BadRow(
            f"has {fields.shown(key)}, which names a file or a web page that is not read, so the model would "
            "see only the name. Save the document as PDF, Word, HTML or text, and give its name as `file`"
        )
