"""Decides which characters of a conversation are trained. A row's own masks override `--loss_scale`."""

from collections.abc import Sequence
from typing import NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.reading.messages import THOUGHT, CharRange, Mask, Message, reasoning_of
from longspan.dataset.templates.chat import ChatTemplate, Rendered
from longspan.dataset.templates.thinking import EMPTY_BLOCK, parted
from longspan.utils.notices import notify


class Trained(NamedTuple):
    """A token is trained if it has a character in `ranges`, unless it lies wholly in `masked`."""

    ranges: list[CharRange]
    masked: list[CharRange]
    weights: Sequence[tuple[CharRange, float]] = ()  # the replies whose loss weight is not 1


def trained_in(rendered: Rendered, template: ChatTemplate, loss_scale: str) -> Trained:
    conversation, text, replies, as_written = rendered
    trains_all = loss_scale.startswith("all")
    ranges, masked = [(0, len(text))] if trains_all else list(replies.values()), []
    for span in replies.values():
        if empty := EMPTY_BLOCK.match(text, *span):
            if loss_scale.endswith("ignore_empty_think"):
                masked.append(empty.span())
            else:
                notify(
                    "A reply has no reasoning, so an empty think block is trained. "
                    "--loss_scale ignore_empty_think masks it."
                )
    messages = conversation.messages
    for index, mask in conversation.masks.items():
        if index in replies or (trains_all and index < len(messages)):
            span = replies.get(index) or _untrained_reply(rendered, template, index)
            masked += _masked_parts(text, span, mask, messages[index], index)
    # Marks that agree with `loss_scale` change nothing, so those messages need not be located.
    marks = {index: mark for index, mark in conversation.marks.items() if mark != trains_all}
    prompts = [index for index in marks if messages[index]["role"] != "assistant"]
    contents = template.find_contents(conversation, as_written) if prompts else {}
    for index in prompts:
        if index not in contents or contents[index][1] > rendered.unchanged:
            raise BadRow(
                f"says whether to train on message {index + 1}, but the chat template rewrites that message, so its "
                "tokens cannot be found. Remove the message's `loss` or `weight` key"
            )
        (masked if trains_all else ranges).append(contents[index])
    if trains_all:
        masked += [_untrained_reply(rendered, template, index) for index in marks if index not in prompts]
    weights = [
        (replies.get(index) or _untrained_reply(rendered, template, index), weight)
        for index, weight in conversation.weights.items()
        if index in replies or trains_all
    ]
    return Trained(ranges, masked, weights)


def _untrained_reply(rendered: Rendered, template: ChatTemplate, index: int) -> CharRange:
    span = template.find_reply(rendered.conversation, index, rendered.as_written)
    if span[1] > rendered.unchanged:
        raise BadRow(f"masks message {index + 1}, which the chat template rewrites. Leave out --loss_scale all")
    return span


def _masked_parts(text: str, span: CharRange, mask: Mask, reply: Message, index: int) -> list[CharRange]:
    """Return where a reply's masked parts are in the rendered `text`.

    Positions shift, because the template may have trimmed the reply, and respaced or dropped its think block.
    """
    thought = THOUGHT.match(mask.content)
    skipped = thought.end() if thought else len(mask.content) - len(mask.content.lstrip())
    answer, reasoning = parted(reply)[1]["content"].strip(), (thought[1] if thought else reasoning_of(reply)).strip()
    # The answer's text may also occur in the reasoning or in a tool call, so search after the reasoning and take the
    # match that comes before any call.
    reasoning_at = text.find(reasoning, *span) if reasoning else -1
    after_reasoning = span[0] if reasoning_at < 0 else reasoning_at + len(reasoning)
    find = text.find if "tool_calls" in reply else text.rfind
    closing = EMPTY_BLOCK.match(text, after_reasoning, span[1])
    answer_at = find(answer, closing.end() if closing else after_reasoning, span[1]) if answer else -1
    if not answer:
        answer_at = closing.end() if closing else after_reasoning
    if answer_at < 0 or not mask.content[skipped:].startswith(answer):
        raise BadRow(
            f"leaves a part of message {index + 1} out of training, but the chat template rewrites that message, so "
            "the part cannot be found. Train on all of that message or on none of it"
        )

    def place(offset: int) -> int:
        """Convert a position in the reply's content to a position in `text`."""
        if offset >= skipped:
            return answer_at + min(offset - skipped, len(answer))
        if not thought or reasoning_at < 0:
            return answer_at
        return reasoning_at + min(max(0, offset - mask.content.find(reasoning)), len(reasoning))

    # If the reply's beginning is masked, also mask what the template puts before it, such as an empty think block.
    has_own_reasoning = reasoning_at >= 0 and not thought
    beginning = answer_at if has_own_reasoning else span[0]
    found = [(place(start) if start else beginning, place(stop)) for start, stop in mask.ranges]
    return [(span[0], answer_at), *found] if mask.reasoning and has_own_reasoning else found
