"""The files that an export may have besides transformers' own: a GGUF file and a Modelfile."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from longspan.engine.hf.embed_and_head import far_reaching_rope
from longspan.evaluation.trained import Trained
from longspan.models.tokenizer_files import adds_bos, set_adds_bos
from longspan.options.prompting import stored_view
from longspan.serving.gguf import LlamaCpp
from longspan.serving.modelfile import MODELFILE, Modelfile, context_length
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.terminal import Terminal

_IMPORTED_BY_OLLAMA = ("default", "llama3")  # Ollama 0.24 drops YaRN and linear scaling from a Llama without a word


@dataclass(frozen=True)
class Formats:
    llama_cpp: LlamaCpp | None = None
    modelfile: Modelfile | None = None
    context: int = 0
    has_spare_bos: bool = False  # the tokenizer adds a BOS token that the chat template's prompts do not have

    @classmethod
    def of(cls, trained: Trained, llama_cpp: LlamaCpp | None, to_ollama: bool, context: int | None) -> "Formats":
        """Refuse what llama.cpp or Ollama would run wrongly. `context` is the user's --max_model_len."""
        if not (llama_cpp or to_ollama):
            return cls()
        if trained.blueprint.source.is_classifier:
            raise Refused(
                "Ollama and GGUF exports are for models that write text. Leave out --to_ollama and --to_gguf."
            )
        source, tokenizer = trained.blueprint.source, trained.encoder.tokenizer
        if stored_view(tokenizer):
            raise Refused(
                "This model was tuned on images, and a GGUF file or an Ollama model from here would have no vision "
                "tower, or would prepare images otherwise than training did. Leave out --to_gguf and --to_ollama, "
                "and serve the export with transformers or vLLM."
            )
        _check_rope(source.text, bool(llama_cpp), to_ollama)
        context = context or context_length(trained)
        return cls(
            llama_cpp, Modelfile.of(tokenizer, context) if to_ollama else None, context, _has_spare_bos(tokenizer)
        )

    def write(self, folder: Path, name: str, generation: GenerationConfig, terminal: Terminal) -> None:
        """Add the files to the finished export in `folder`, which will be called `name`."""
        if self.has_spare_bos:  # both programs add it to every prompt if the tokenizer's settings say so
            set_adds_bos(folder, False)
        if self.llama_cpp:
            terminal.say(f"Converting to {self.llama_cpp.file_name} with llama.cpp.")
            self.llama_cpp.convert(folder, name)
        if self.has_spare_bos and self.llama_cpp:
            set_adds_bos(folder, True)
        elif self.has_spare_bos:
            notify("The export has add_bos_token false, or Ollama would add a BOS token that training did not have.")
        if self.modelfile:
            weights = f"./{self.llama_cpp.file_name}" if self.llama_cpp else "."
            (folder / MODELFILE).write_text(self.modelfile.text(weights, generation), "utf-8", newline="\n")

    def commands(self, folder: Path) -> list[str]:
        """The commands that serve the export in `folder`."""
        found = []
        if self.llama_cpp:
            file = shlex.quote(str(folder / self.llama_cpp.file_name))
            found.append(f"llama-server --model {file} --jinja --ctx-size {self.context}")
        if self.modelfile:
            found.append(f"ollama create tuned --file {shlex.quote(str(folder / MODELFILE))} && ollama run tuned")
        return found


def _check_rope(config: PreTrainedConfig, to_gguf: bool, to_ollama: bool) -> None:
    scaling = far_reaching_rope(config).get("rope_type", "default")
    if scaling == "dynamic":
        raise Refused(
            "llama.cpp and Ollama have no dynamic RoPE scaling, and would run this model without it. "
            "Leave out --to_gguf and --to_ollama, or train with --rope_scaling yarn."
        )
    if to_ollama and scaling == "yarn" and config.model_type.startswith("qwen3"):
        raise Refused(
            "Ollama 0.24 runs Qwen3 models without YaRN's attention factor, so its replies would differ from this "
            "model's. Leave out --to_ollama, and serve the file of --to_gguf with llama-server."
        )
    if not to_gguf and scaling not in _IMPORTED_BY_OLLAMA:
        raise Refused(
            f"Ollama's own import of safetensors would lose this model's RoPE scaling ({scaling}). "
            "Add --to_gguf q8_0, and the Modelfile will use that file."
        )


def _has_spare_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    if not (tokenizer.chat_template and adds_bos(tokenizer)):
        return False
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    return not prompt.startswith(tokenizer.bos_token)
