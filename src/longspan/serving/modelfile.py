"""Ollama's Modelfile: the chat template, the stop tokens, the sampling settings and the context length."""

import math
from dataclasses import dataclass

from transformers import GenerationConfig, PreTrainedTokenizerBase

from longspan.evaluation.trained import Trained
from longspan.models.tokenizer_files import adds_bos
from longspan.runs.names import ARGUMENTS, STATE
from longspan.runs.stored import read_checkpoint_json
from longspan.serving.go_template import GoTemplate
from longspan.utils.errors import Refused

MODELFILE = "Modelfile"
_LEAST_CONTEXT = 32768  # a model that was tuned on short rows still gets long documents
_REPLY = 1024


@dataclass(frozen=True)
class Modelfile:
    template: str
    context: int
    tokenizer: PreTrainedTokenizerBase

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, context: int) -> "Modelfile":
        """Refuse a model that Ollama would prompt wrongly."""
        start = tokenizer.bos_token if adds_bos(tokenizer) else ""  # Ollama adds this itself

        def render(messages: list[dict[str, str]]) -> str:
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            return text.removeprefix(start)

        template = GoTemplate.of(render).text() if tokenizer.chat_template else "{{ .Prompt }}"
        return cls(template, context, tokenizer)

    def text(self, weights: str, generation: GenerationConfig) -> str:
        """`weights` is the GGUF file or the folder that Ollama imports."""
        stops = [self.tokenizer.decode([token]) for token in generation.eos_token_id or ()]
        # Ollama has defaults of its own for all of these, so each is written.
        settings = {
            "num_ctx": self.context,
            "temperature": (1 if generation.temperature is None else generation.temperature)
            * bool(generation.do_sample),
            "top_p": generation.top_p or 1,
            "top_k": 50 if generation.top_k is None else generation.top_k,
            "repeat_penalty": generation.repetition_penalty or 1,
        }
        lines = [f"FROM {weights}", *(f"PARAMETER {name} {value}" for name, value in settings.items())]
        lines += [f"PARAMETER stop {_quoted(stop)}" for stop in [*stops, *(generation.stop_strings or ())] if stop]
        return "\n".join([*lines, f'TEMPLATE """{self.template}"""', ""])


def context_length(trained: Trained) -> int:
    """Room for the longest training row and a reply, within the model's limit."""
    assert trained.checkpoint
    longest = read_checkpoint_json(trained.checkpoint / STATE).get("longest_row")
    longest = longest or read_checkpoint_json(trained.checkpoint / ARGUMENTS).get("max_length") or trained.limit or 0
    wanted = max(math.ceil(longest / _REPLY + 1) * _REPLY, _LEAST_CONTEXT)
    return min(wanted, trained.limit or wanted)


def _quoted(stop: str) -> str:
    if '"' in stop or not stop.replace("\n", "").isprintable():
        raise Refused(f"A Modelfile cannot hold this model's stop text {stop!r}. Leave out --to_ollama.")
    return f'"{stop}"'
