"""Translates a chat template from Jinja to Go's template language, which Ollama uses.

The Jinja is not parsed. It is run on chats whose messages are markers, and the text between the markers is kept. The
result is then tried on other chats, and a template that it does not reproduce is refused.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jinja2 import TemplateError

from longspan.utils.errors import Refused
from longspan.utils.text import counted

Render = Callable[[list[dict[str, str]]], str]  # messages -> the prompt for the next reply

_SYSTEM = "zqSystemqz"
_TURN = re.compile(r"zqTurn\dqz")
_THINK_END, _BLANK = "</think>", " \t\r\n"
_ROLES = ("system", "user", "assistant")
# Go's templates have neither arithmetic nor string functions: `len (slice $text 1)` is the length less one.
_TRIMMED = """\
{{- define "trimmed" }}
  {{- $text := . }}
  {{- range len . }}
    {{- if eq (slice $text 0 1) " " "\\t" "\\r" "\\n" }}{{ $text = slice $text 1 }}
    {{- else if eq (slice $text (len (slice $text 1))) " " "\\t" "\\r" "\\n" }}
      {{- $text = slice $text 0 (len (slice $text 1)) }}
    {{- else }}{{ break }}{{ end }}
  {{- end }}
  {{- $text }}
{{- end }}
"""
_REASONING_DROPPED = """
  {{- $reply := .Content }}{{ $text := $reply }}
  {{- range $at := len $reply }}
    {{- $rest := slice $reply $at }}
    {{- if and (ge (len $rest) 8) (eq (slice $rest 0 8) "</think>") }}{{ $text = slice $rest 8 }}{{ end }}
  {{- end }}
  {{- if ne $text $reply }}%s{{ else }}%s{{ end }}"""


class Layout(NamedTuple):
    """The template's own text, by where it stands. It may hold the marker of the system prompt."""

    before_only: str  # before the question of a chat that has one
    before_first: str
    before_middle: str
    before_last: str
    before_reply: str
    after_last: str
    trims: frozenset[str]  # the roles whose messages lose the white space at their ends

    def shown(self, role: str, text: str) -> str:
        return text.strip(_BLANK) if role in self.trims else text

    def shows(self, role: str, value: str) -> str:
        """The action that prints a message as `shown` does."""
        return f'{{{{ template "trimmed" {value} }}}}' if role in self.trims else f"{{{{ {value} }}}}"

    def prints(self, name: str) -> str:
        """The actions that print the text in the field `name`."""
        return self.shows("system", "$.System").join(map(_constant, getattr(self, name).split(_SYSTEM)))

    def before(self, is_first: bool, is_last: bool) -> str:
        if is_first:
            return self.before_only if is_last else self.before_first
        return self.before_last if is_last else self.before_middle


@dataclass(frozen=True)
class GoTemplate:
    plain: Layout
    with_system: Layout | None  # None if the template refuses a system prompt
    drops_reasoning: bool  # of earlier replies
    trims_after_reasoning: bool

    @classmethod
    def of(cls, render: Render) -> "GoTemplate":
        try:
            with_system = _find_layout(render, _SYSTEM)
        except TemplateError:
            with_system = None
        try:
            reasoned = render(_chat(["Q", f"<think>\nzqWhyqz\n{_THINK_END}\n\n\nzqAqz", "Q"], None))
            found = cls(
                _find_layout(render, None), with_system, "zqWhyqz" not in reasoned, "\n\n\nzqAqz" not in reasoned
            )
            for what, turns, system in found._trials():
                if found.render(turns, system) != render(_chat(turns, system)):
                    raise _inexpressible(f"Ollama would build another prompt for {what}")
        except TemplateError as error:
            raise _inexpressible(f"it fails on a plain chat ({error})") from error
        return found

    def render(self, turns: Sequence[str], system: str | None = None) -> str:
        """The prompt that Ollama builds from `text`. `turns` are questions and replies in turn, the last a question."""
        layout, parts = self.with_system if system else self.plain, list[str]()
        assert layout
        for at, text in enumerate(turns):
            parts.append(layout.before_reply if at % 2 else layout.before(not at, at == len(turns) - 1))
            if at % 2 and self.drops_reasoning and _THINK_END in text:
                text = text.rpartition(_THINK_END)[2].strip(_BLANK * self.trims_after_reasoning)
            parts.append(layout.shown(_ROLES[1 + at % 2], text))
        return "".join([*parts, layout.after_last]).replace(_SYSTEM, layout.shown("system", system or ""))

    def text(self) -> str:
        """The template in Go's language. All of its own text is in string constants, so nothing needs other escapes."""
        with_system = (
            self._loop(self.with_system) if self.with_system else _failure("This model takes no system prompt")
        )
        text = "\n".join(["{{- if .System }}", with_system, "{{- else }}", self._loop(self.plain), "{{- end }}"])
        return _TRIMMED * ('template "trimmed"' in text) + text

    def _loop(self, layout: Layout) -> str:
        reply = layout.shows("assistant", ".Content")
        if self.drops_reasoning:
            rest = '{{ template "trimmed" $text }}' if self.trims_after_reasoning else "{{ $text }}"
            reply = _REASONING_DROPPED % (rest, reply)
        lines = [
            "{{- $is_first := true }}",
            "{{- range $number, $_ := .Messages }}",
            "{{- $is_last := eq (len (slice $.Messages $number)) 1 }}",
            '{{- if eq .Role "user" }}',
            "  {{- if and $is_first $is_last }}" + layout.prints("before_only"),
            "  {{- else if $is_first }}" + layout.prints("before_first"),
            "  {{- else if $is_last }}" + layout.prints("before_last"),
            "  {{- else }}" + layout.prints("before_middle"),
            "  {{- end }}" + layout.shows("user", ".Content"),
            "  {{- if $is_last }}" + layout.prints("after_last") + "{{ end }}",
            "  {{- $is_first = false }}",
            # Ollama drops the oldest messages of a long chat, which may leave a reply at its start.
            '{{- else if and (eq .Role "assistant") $is_first }}',
            '{{- else if and (eq .Role "assistant") $is_last }}' + layout.prints("after_last") + "{{ .Content }}",
            '{{- else if eq .Role "assistant" }}' + layout.prints("before_reply") + reply,
            '{{- else if or (ne .Role "system") $is_last }}' + _failure("A chat must be questions and replies"),
            "{{- end }}",
            "{{- end }}",
        ]
        return "\n".join(lines)

    def _trials(self) -> Iterator[tuple[str, list[str], str | None]]:
        turns = ["How long?", "Ten days.", 'And "{{ it }}"?', "Yes.\n\nNo.", "Who <b>&</b> why?", "Él.", "When?"]
        for system in (None, " Be brief.\n") if self.with_system else (None,):
            more = " and a system prompt" * bool(system)
            for count in (1, 3, 5, 7):
                yield f"a chat of {counted(count, 'message')}{more}", turns[:count], system
            yield f"messages with white space at their ends{more}", [" A\n", " B\n", "\nC "], system
            yield f"an earlier reply with reasoning{more}", ["A", f"<think>\nB\n{_THINK_END}\n\nC", "D"], system


def _chat(turns: Sequence[str], system: str | None) -> list[dict[str, str]]:
    messages = [{"role": _ROLES[1 + at % 2], "content": text} for at, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def _find_layout(render: Render, system: str | None) -> Layout:
    def between(count: int) -> list[str]:
        markers = [f"zqTurn{at}qz" for at in range(count)]
        if _TURN.findall(text := render(_chat(markers, system))) != markers:
            raise _inexpressible("it does not show each message once and in order")
        return _TURN.split(text)

    (only, after_last), (first, reply, middle, _, last, _) = between(1), between(5)
    padded = render(_chat(["\tuser\t", "\tassistant\t", "Q"], system and "\tsystem\t"))
    trims = frozenset(role for role in _ROLES if f"{role}\t" not in padded)
    return Layout(only, first, middle, last, reply, after_last, trims)


def _constant(text: str) -> str:
    """An action that prints `text`. Ollama would drop unprintable characters from a Modelfile, so they are escaped."""
    short = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
    escaped = "".join(short.get(x) or (x if x.isprintable() else f"\\U{ord(x):08x}") for x in text)
    return f'{{{{ "{escaped}" }}}}' if text else ""


def _failure(message: str) -> str:
    """An action that fails the request, with `message` in its error. A text cannot be called."""
    return f'{{{{- call "{message}" }}}}'


def _inexpressible(why: str) -> Refused:
    return Refused(
        f"--to_ollama cannot translate this model's chat template to Ollama's template language: {why}. "
        "Leave out --to_ollama. With --to_gguf, `llama-server --jinja` runs the template as it is."
    )
