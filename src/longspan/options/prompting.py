"""How a model is prompted: its chat template, its system prompt and its enable_thinking switch.

All three are stored in the tokenizer's chat template, the last two as a few lines of Jinja at its start. So any program
that loads the tokenizer of a checkpoint or an export, such as a later run or a server, builds the same prompts as
training did.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from longspan.options.data import DataOptions
from longspan.options.images import ViewOptions, view_of
from longspan.utils.errors import Refused
from longspan.utils.files import user_path

Template = str | dict[str, str] | None  # a model may have several, by name

# `--chat_template plain`, for a base model: it adds no token that the model has not learnt.
PLAIN = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n\\n' }}{% endfor %}"
)
_CONTINUES, _VIEW = "continues_text", "image_settings"  # in tokenizer_config.json
_SETTINGS = re.compile(r"\{%- set trained_with = (\{.*\}) %\}\n(?s:.*?)\{#- The model's own template follows\. #\}\n")
# A request's own system message or enable_thinking overrides the trained setting. DeepSeek calls the switch `thinking`.
_APPLYING = """\
{%- if trained_with.system is defined and messages[0].role != 'system' %}
    {%- set as_parts = [{'type': 'text', 'text': trained_with.system}] %}
    {%- set trained_system = trained_with.system if messages[0].content is string else as_parts %}
    {%- set messages = [{'role': 'system', 'content': trained_system}] + messages | list %}
{%- endif %}
{%- if trained_with.enable_thinking is defined and enable_thinking is not defined %}
    {%- set enable_thinking = trained_with.enable_thinking %}
    {%- set thinking = thinking if thinking is defined else enable_thinking %}
{%- endif %}
{#- The model's own template follows. #}
"""


class Prompting(NamedTuple):
    template: Template  # without the lines of Jinja that `store` puts in front
    system: str | None = None
    enable_thinking: bool | None = None
    continues_text: bool = False  # the model was last trained by `pt`, so `infer --prompt` continues plain text

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> "Prompting":
        stored, continues = tokenizer.chat_template, tokenizer.init_kwargs.get(_CONTINUES) is True
        named = stored if isinstance(stored, dict) else {"": stored or ""}
        found = _SETTINGS.match(next(iter(named.values()), ""))
        settings = json.loads(found[1]) if found else {}
        own = {name: without_settings(text) for name, text in named.items()}
        template = own if isinstance(stored, dict) else own[""] or None
        return cls(template, settings.get("system"), settings.get("enable_thinking"), continues)

    def under(self, options: DataOptions) -> "Prompting":
        """Return these settings with the user's options applied. An empty --system removes an earlier run's prompt."""
        template = _read_template(options.chat_template) if options.chat_template else self.template
        system = self.system if options.system is None else options.system or None
        thinks = self.enable_thinking if options.enable_thinking is None else options.enable_thinking
        return Prompting(template if options.use_chat_template else PLAIN, system, thinks, self.continues_text)

    def after(self, options: DataOptions) -> "Prompting":
        """Return the settings to save with a model that is trained with `options`.

        Training on plain text (`pt`) does not change how the model chats, so only --chat_template is applied then.
        """
        if not options.is_pretraining:
            return self.under(options)._replace(continues_text=False)
        template = _read_template(options.chat_template) if options.chat_template else self.template
        return self._replace(template=template, continues_text=True)

    @property
    def front(self) -> str:
        """The lines of Jinja that apply these settings to the template after them."""
        settings = {"system": self.system, "enable_thinking": self.enable_thinking}
        settings = {name: value for name, value in settings.items() if value is not None}
        return f"{{%- set trained_with = {json.dumps(settings, ensure_ascii=False)} %}}\n{_APPLYING}" * bool(settings)

    def store(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if isinstance(self.template, dict):
            tokenizer.chat_template = {name: self.front + text for name, text in self.template.items()}
        else:
            tokenizer.chat_template = self.template and self.front + self.template
        tokenizer.init_kwargs.pop(_CONTINUES, None)
        if self.continues_text:
            tokenizer.init_kwargs[_CONTINUES] = True


def store_view(tokenizer: PreTrainedTokenizerBase, options: ViewOptions | None) -> None:
    """Record how a run showed its images to the model, or with None that it had no images."""
    tokenizer.init_kwargs.pop(_VIEW, None)
    if options:
        tokenizer.init_kwargs[_VIEW] = view_of(options)


def stored_view(tokenizer: PreTrainedTokenizerBase | None) -> dict[str, Any]:
    found = None if tokenizer is None else tokenizer.init_kwargs.get(_VIEW)
    return {name: found[name] for name in ViewOptions.model_fields if name in found} if isinstance(found, dict) else {}


def with_images(own: str | None, of_processor: str) -> str:
    """Join a tokenizer's template for text and its processor's for images, as one that serves both."""
    of_processor = without_settings(of_processor)  # an export's has those of its own run
    if not own:
        return of_processor
    has_parts = "messages | map(attribute='content') | select('iterable') | reject('string') | list"
    first, second = (template.removesuffix("\n") for template in (of_processor, own))  # as Jinja does at the very end
    return f"{{% if {has_parts} %}}\n{first}{{% else %}}\n{second}{{% endif %}}"


def without_settings(template: str) -> str:
    return template[found.end() :] if (found := _SETTINGS.match(template)) else template


def adopt_arguments(tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any]) -> None:
    """Copy the prompt settings from args.json into the tokenizer. ms-swift and longspan 0.1 saved them only there."""
    names = ("system", "enable_thinking", "use_chat_template")
    recorded = {name: arguments[name] for name in names if arguments.get(name) is not None}
    if recorded:
        recorded["loss_scale"] = "all" if arguments.get("loss_scale") == "all" else "default"
        Prompting.of(tokenizer).after(DataOptions().updated(**recorded)).store(tokenizer)


def _read_template(name: str) -> str:
    if name == "plain":
        return PLAIN
    try:
        return without_settings(user_path(name).read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise Refused(f"Cannot read --chat_template {name}. Give the path of a Jinja file in UTF-8.") from error
