"""The model card of a checkpoint or an export. It may be published, so it omits local paths and the system prompt."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from longspan.runs.names import ARGUMENTS, LOG, STATE, is_saved_rows
from longspan.runs.owner import continued_run, read_object
from longspan.utils.text import printable

CARD = "README.md"

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_OF_LORA = ("lora_rank", "lora_alpha", "lora_dropout", "target_modules", "target_parameters", "modules_to_save")
_SETTINGS = (
    *("tuner_type", *_OF_LORA, "use_dora", "use_rslora", "quant_bits", "use_galore", "torch_dtype", "max_length"),
    *("rope_scaling", "packing", "loss_scale", "beta", "loss_type", "optim", "learning_rate", "lr_scheduler_type"),
    *("warmup_ratio", "warmup_steps", "weight_decay", "seed"),
)


@dataclass(frozen=True)
class Card:
    """The facts for a model card, read from a checkpoint. Another program's checkpoint supplies fewer of them."""

    arguments: dict[str, Any]
    state: dict[str, Any]
    log: list[dict[str, Any]]  # the lines of logging.jsonl up to the checkpoint's step

    @classmethod
    def read(cls, checkpoint: Path) -> "Card":
        arguments, state = read_object(checkpoint / ARGUMENTS), read_object(checkpoint / STATE)
        base = read_object(checkpoint / "adapter_config.json").get("base_model_name_or_path")
        is_in_its_run = state and continued_run(checkpoint.parent, checkpoint)
        log = list(_records(checkpoint.parent / LOG, state["global_step"])) if is_in_its_run else []
        return cls({"model": base} | arguments, state, log)

    @property
    def base_id(self) -> str | None:
        """The base model's id on the Hugging Face hub, or None. A run records any other model by its absolute path."""
        return _hub_id(self.arguments["model"])

    @property
    def _has_head(self) -> bool:
        return self.arguments.get("task_type") == "seq_cls" or self.arguments.get("rlhf_type") == "rm"

    def text(self, is_adapter: bool, auto_class: str) -> str:
        """The card as Markdown. `auto_class` names the transformers class that loads the model."""
        base = _code(self.base_id) if self.base_id else f"the local model {_code(_last_part(self.arguments['model']))}"
        base = base if self.arguments["model"] else "a model that is not recorded"
        if self.base_id and (revision := self.arguments.get("model_revision")):
            base += f" (revision {_code(revision)})"
        what = f"A LoRA adapter for {base}." if is_adapter else f"A fine-tune of {base}."
        if not is_adapter and self.arguments.get("tuner_type") != "full":
            what += " Its adapter is merged into the weights."
        if version := self.arguments.get("longspan_version"):
            what += f" It was trained with longspan {_code(version)}."
        settings = [x for x in _SETTINGS if self.arguments.get("tuner_type") != "full" or x not in _OF_LORA]
        sections = {
            "Use": self._use(is_adapter, auto_class),
            "Training": _listed(self._training()),
            "Settings": _listed({x: _code(self.arguments[x]) for x in settings if self.arguments.get(x)}),
        }
        parts = [
            f"---\n{yaml.safe_dump(self._metadata(is_adapter), sort_keys=False)}---",
            f"# {'LoRA adapter' if is_adapter else 'Fine-tuned model'}",
            what,
            *(f"## {title}\n\n{body}" for title, body in sections.items() if body),
        ]
        return "\n\n".join(parts) + "\n"

    def _metadata(self, is_adapter: bool) -> dict[str, Any]:
        tags = ["longspan", *(["lora"] if is_adapter else []), self.arguments.get("rlhf_type") or "sft"]
        found: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
        found |= {
            "pipeline_tag": "text-classification" if self._has_head else "text-generation",
            "tags": tags if self.state else tags[1:-1],
        }
        if self.base_id:
            found |= {"base_model": self.base_id, "base_model_relation": "adapter" if is_adapter else "finetune"}
        if self.state and self.arguments.get("use_hf") is not False:  # on this hub a ModelScope id is someone else's
            names = map(_data_id, self.arguments.get("dataset", ()))
            found["datasets"] = list(dict.fromkeys(filter(None, names)))
        return {key: value for key, value in found.items() if value}

    def _use(self, is_adapter: bool, auto_class: str) -> str:
        path = 'path = "."  # this folder, or its name on the hub'
        imports = f"from transformers import {auto_class}, AutoTokenizer"
        tokenizer, remarks = "tokenizer = AutoTokenizer.from_pretrained(path)", []
        if is_adapter and self._has_head:
            return (
                "`longspan infer --adapters . --val_dataset FILE` scores rows. `longspan export --adapters .` writes a "
                f"merged model, with the head and its labels, that transformers' `{auto_class}` loads."
            )
        if not is_adapter:
            lines = [imports, "", path, tokenizer, f"model = {auto_class}.from_pretrained(path)"]
        elif self.arguments.get("rope_scaling") not in (None, "none") or self.arguments.get("quant_bits"):
            base = "" if self.base_id else ', model="BASE_MODEL_FOLDER"'
            lines = ["import longspan", "", 'path = "."  # this folder', f"model = longspan.load(adapters=path{base})"]
            remarks.append(
                "The base model was quantised or had RoPE scaling, which PEFT alone does not restore. "
                "`longspan export --adapters .` writes a merged model that transformers loads."
            )
        else:
            revision = self.base_id and self.arguments.get("model_revision")
            base = json.dumps(self.base_id or "BASE_MODEL_FOLDER")
            base += f", revision={json.dumps(revision)}" if revision else ""
            lines = ["from peft import PeftModel", imports, "", path, tokenizer]
            lines += [f"base = {auto_class}.from_pretrained({base})", "model = PeftModel.from_pretrained(base, path)"]
        is_plain = self.arguments.get("use_chat_template") is False
        if is_plain and self.arguments.get("loss_scale") == "all":
            remarks.append("It was trained on plain text. Its chat template is that of the model it started from.")
        elif is_plain or self.arguments.get("system") or self.arguments.get("enable_thinking") is not None:
            remarks.append("Its chat template builds prompts as in training, including any system prompt.")
        return "\n\n".join(["\n".join(["```python", *lines, "```"]), *remarks])

    def _training(self) -> dict[str, str]:
        if not self.state:
            return {}
        step, objective = self.state["global_step"], self.arguments.get("rlhf_type")
        source = {"grpo": "rewards", "gkd": "a teacher"}.get(str(objective), "preferences")
        found = {"Objective": f"{source}, by {_code(objective)}" if objective else "next-token cross-entropy"}
        if self._has_head and not objective:
            found["Objective"] = _code(self.arguments.get("problem_type"))
        for label, key in (("Data", "dataset"), ("Validation data", "val_dataset")):
            found[label] = ", ".join(map(_data_name, self.arguments.get(key, ())))
        if start := self.arguments.get("adapters"):
            found["Started from the adapter"] = _code(_last_part(start))
        rows = self.state.get("rows_per_step")
        found["Steps"] = f"{step:,}" + (f", of up to {rows:,} rows each" if rows else "")
        log = [*self.log, {"global_step": step, "eval_loss": self.state.get("eval_loss")}]
        for label, key in (("Training loss", "loss"), ("Validation loss", "eval_loss")):
            losses = {x["global_step"]: x[key] for x in log if isinstance(x.get(key), float)}
            ends = sorted({min(losses), max(losses)}) if losses else []
            found[label] = ", ".join(f"{losses[at]:.4f} at step {at:,}" for at in ends)
        return found


def public_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """A run's options, made safe to publish: `system` and `columns` are dropped, and paths cut to their last part."""

    def public(value: Any) -> Any:
        if isinstance(value, list):
            return [public(each) for each in value]
        return _last_part(value) if isinstance(value, str) and PureWindowsPath(value).root else value

    return {name: public(value) for name, value in arguments.items() if name not in ("system", "columns")}


def _records(log: Path, step: int) -> Iterator[dict[str, Any]]:
    with suppress(OSError), log.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # the process was killed while writing this line
                if (record := json.loads(line))["global_step"] <= step:
                    yield record


def _hub_id(name: object) -> str | None:
    return name if isinstance(name, str) and _HUB_ID.fullmatch(name) else None


def _data_id(name: str) -> str | None:
    """A data set's hub id without any `:subset` or `#rows` suffix, or None if `name` is not a hub id."""
    return _hub_id(re.sub(r"(:[\w.-]+)?(#\d+)?$", "", name))


def _last_part(path: object) -> str:
    """The last part of a path, split at / or at a backslash, since the checkpoint may come from another system."""
    return PureWindowsPath(str(path)).name


def _data_name(name: str) -> str:
    if _data_id(name):
        return _code(name)
    return "rows given in Python" if is_saved_rows(name) else _code(_last_part(name))


def _code(value: object) -> str:
    """`value` as a one-line Markdown code span, so that nothing in it is rendered as Markdown or HTML."""
    text = printable(value if isinstance(value, str) else json.dumps(value)).replace("\n", "\\n")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _listed(items: dict[str, str]) -> str:
    return "\n".join(f"- {name}: {value}" for name, value in items.items() if value)
