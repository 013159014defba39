"""The text of `--help`."""

import shutil
import textwrap

from longspan.options.commands import COMMANDS, USED
from longspan.options.kinds import FIELDS, flags_of, forms, takes_several
from longspan.options.schema import GROUPS
from longspan.options.swift import ALIASES

_OVERVIEW = """\
usage: longspan COMMAND [CONFIG.yaml] [--flag VALUE ...]

  sft    Fine-tune a Hugging Face language model on long text, with exact gradients.
  pt     The same on plain text: all of it is trained, and no chat template is used.
  rlhf   Tune on preferences, by DPO, KTO, ORPO, SimPO or CPO.
  plan   Say what that run would need and whether it fits, without loading weights.
  verify Compare the engine's loss and gradients with the stock model's, on your weights, device and layout.
  data   Show the rows that it would train on: their layout, their lengths, and what is learnt.
  infer  Ask a model about a long document, chat with it, or answer a data set.
  eval   Measure loss by position, answers, and retrieval of a hidden fact.
  export Merge an adapter into its model, as a folder that transformers loads.
  web-ui Set up, check, start and watch a run in the browser."""
_USAGE = {
    "sft": "usage: longspan sft [CONFIG.yaml] --model MODEL --dataset FILE [FILE ...] [--flag VALUE ...]",
    "pt": "usage: longspan pt [CONFIG.yaml] --model MODEL --dataset FILE [FILE ...] [--flag VALUE ...]\n\n"
    "It is sft with --use_chat_template false --loss_scale all.",
    "rlhf": "usage: longspan rlhf [CONFIG.yaml] --model MODEL --dataset FILE [--rlhf_type dpo] [--flag VALUE ...]",
    "plan": "usage: longspan plan [CONFIG.yaml] --model MODEL --max_length N [--flag VALUE ...]\n\n"
    "The model may be a folder with only config.json. With --dataset, its longest rows are planned for.",
    "data": "usage: longspan data [CONFIG.yaml] --model MODEL --dataset FILE [FILE ...] [--flag VALUE ...]\n\n"
    "It needs the model's tokenizer, and not its weights. It also accepts the other flags of sft.",
    "verify": "usage: longspan verify [CONFIG.yaml] --model MODEL [--flag VALUE ...]",
    "infer": "usage: longspan infer (--adapters CHECKPOINT | --model MODEL) [--file FILE] [--prompt TEXT] [--flag ...]",
    "eval": "usage: longspan eval (--adapters CHECKPOINT | --model MODEL) [--val_dataset FILE] [--flag VALUE ...]",
    "export": "usage: longspan export --adapters CHECKPOINT --merge_lora true [--output_dir FOLDER]",
    "web-ui": "usage: longspan web-ui [CONFIG.yaml] [--flag VALUE ...]",
}
_OUTPUTS = {
    "eval": "A new or empty folder for the results. Default: eval/<time>.",
    "export": "A new or empty folder for the model. Default: <checkpoint>-merged.",
}
_FLAGS = "Flags are ms-swift's; --flag-name works as well as --flag_name. They override the YAML file."
_INDENT = 36


def command_help(command: str | None) -> str:
    """Without a command, the list of commands and then the help of `sft`."""
    width = min(max(shutil.get_terminal_size((120, 24)).columns, 72), 120)
    lines = [_USAGE[command] if command else f"{_OVERVIEW}\n\n{_USAGE['sft']}", "", _FLAGS]
    own = {"This command": COMMANDS[command or "sft"]}
    for title, group in (own | GROUPS).items():
        names = flags_of(group)
        if title in GROUPS and command in USED:
            names = [name for name in names if name in USED[command]]
        if names and not (title == "Preference" and command in (None, "sft", "pt")):
            lines += ["", f"{title}:"]
        for name in names:
            takes, text = describe_flag(name)
            text = _OUTPUTS.get(command or "", text) if name == "output_dir" else text
            flag, wrapped = f"  --{name} {takes}", textwrap.wrap(text, width - _INDENT, break_on_hyphens=False)
            lines.append(flag.ljust(_INDENT) + wrapped.pop(0) if len(flag) < _INDENT - 1 else flag)
            lines += [" " * _INDENT + line for line in wrapped]
    return "\n".join(lines)


def describe_flag(name: str) -> tuple[str, str]:
    """What it takes, and what it means."""
    field = FIELDS[name]
    text = str(field.description)
    if field.default not in (None, "", []):
        default = " ".join(map(str, field.default)) if isinstance(field.default, list) else str(field.default).lower()
        text += f" Default: {default}."
    text += "".join(f" Also --{alias}." for alias, target in ALIASES.items() if target == name)
    if name == "shard":
        text += " Also --deepspeed zero2, zero3, their _offload forms, or a JSON file."
    if name == "torch_dtype":
        text += " Also --bf16 or --fp16."
    if name == "engine":
        text += " Also --ulysses_seq_parallel true or false."
    takes = "|".join(forms(name))
    return f"{takes} ..." if takes_several(name) else takes, text
