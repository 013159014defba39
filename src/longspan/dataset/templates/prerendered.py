"""Recognises a prompt that was put through a chat template before it was saved, so that it is not wrapped again."""

import re

from longspan.batch.row import BadRow
from longspan.dataset.reading.messages import Conversation

# How the common templates begin a conversation, and how they open a reply.
_BEGINS = (
    *("<|im_start|>", "<|start_header_id|>", "<|header_start|>", "<start_of_turn>", "<|turn>", "<|start|>", "[INST]"),
    *("<|system|>", "<|user|>", "<\uff5cUser\uff5c>"),
)
_OPENS = (
    *("<|im_start|>assistant", "assistant<|end_header_id|>", "assistant<|header_end|>", "<start_of_turn>model"),
    *("<|turn>model", "<|start|>assistant", "[/INST]", "<|assistant|>", "<\uff5cAssistant\uff5c>"),
)
_START_TOKEN = re.compile(r"\s*(<s>|<bos>|<[|\uff5c]begin[^>]{1,20}>|\[gMASK\]<sop>)?\s*")
_AFTER_OPENING = re.compile(r"\s*(<think>\s*(</think>\s*)?)?")


def prerendered(conversation: Conversation, own: tuple[str, str] | None) -> tuple[str, str] | None:
    """Return the prompt and the reply (or "") if the conversation is such a prompt, and otherwise None.

    `own` is how the model's template begins a conversation and opens a reply. With None, any template is accepted.
    """
    messages = conversation.messages
    if [message["role"] for message in messages] not in (["user"], ["user", "assistant"]):
        return None
    prompt, reply = messages[0]["content"], messages[-1]["content"] * (len(messages) - 1)
    begins, opens = (*_BEGINS, *filter(None, (own or ())[:1])), (*_OPENS, *filter(None, (own or ())[1:]))
    start = _START_TOKEN.match(prompt)
    if not (start and prompt.startswith(begins, start.end())):
        return None
    if opened := next((x for x in opens if reply.lstrip().startswith(x)), None):  # the reply holds its own opening
        cut = len(reply) - len(reply.lstrip().removeprefix(opened).lstrip("\n"))
        prompt, reply = prompt + reply[:cut], reply[cut:]
    found = [x for x in opens if x in prompt and _AFTER_OPENING.fullmatch(prompt.rpartition(x)[2])]
    if not found:
        return None
    if own and own[1] not in found:
        raise BadRow(
            f"has a prompt that is already written in another model's chat template ({found[0]}). Give its turns as "
            "`messages`, or train on the text as it is with --use_chat_template false"
        )
    if conversation.tools or conversation.masks or messages[-1].keys() - {"role", "content"}:
        raise BadRow("has a prompt that is already in a chat template, and tools, masks or reasoning. Give `messages`")
    return prompt, reply
