"""The text of `--help`."""

import shutil
import textwrap

from longspan.options.commands import COMMANDS
from longspan.options.kinds import FIELDS, flags_of, forms, takes_several
from longspan.options.schema import GROUPS
from longspan.options.swift import ALIASES

_FLAGS = "The flags have ms-swift's names, and override the YAML file. --flag-name works as well as --flag_name."
_INDENT = 36


def command_help(command: str | None) -> str:
    """Return the help of `command`. For None, return the list of commands followed by the help of `sft`."""
    width = min(max(shutil.get_terminal_size((120, 24)).columns, 72), 120)
    about = COMMANDS[command or "sft"]
    listed = [f"  {name:<6} {each.summary}" for name, each in COMMANDS.items()]
    lines = [] if command else ["usage: longspan COMMAND [CONFIG.yaml] [--flag VALUE ...]", "", *listed, ""]
    lines += [f"usage: longspan {command or 'sft'} {about.usage}", "", _FLAGS]
    for title, group in ({"This command": about.options} | GROUPS).items():
        names = flags_of(group)
        if title in GROUPS and about.uses is not None:
            names = [name for name in names if name in about.uses]
        if names and not (title.startswith(("Preference", "Sampling")) and command in (None, "sft", "pt")):
            lines += ["", f"{title}:"]
        for name in names:
            takes, text = describe_flag(name)
            text = about.output if about.output and name == "output_dir" else text
            flag, wrapped = f"  --{name} {takes}", textwrap.wrap(text, width - _INDENT, break_on_hyphens=False)
            lines.append(flag.ljust(_INDENT) + wrapped.pop(0) if len(flag) < _INDENT - 1 else flag)
            lines += [" " * _INDENT + line for line in wrapped]
    return "\n".join(lines)


def describe_flag(name: str) -> tuple[str, str]:
    """Return the values that a flag takes, such as "auto|N", and its help text with its default and aliases."""
    field = FIELDS[name]
    text = str(field.description)
    if field.default not in (None, "", []):
        default = " ".join(map(str, field.default)) if isinstance(field.default, list) else str(field.default).lower()
        text += f" Default: {default}."
    text += "".join(f" Alias: --{alias}." for alias, target in ALIASES.items() if target == name)
    if name == "shard":
        text += " --deepspeed also sets this: zero2, zero3, zero2_offload, zero3_offload or a JSON file."
    if name == "torch_dtype":
        text += " --bf16 and --fp16 also set this."
    if name == "engine":
        text += " --ulysses_seq_parallel true means tiled, and false means stock."
    takes = "|".join(forms(name))
    return f"{takes} ..." if takes_several(name) else takes, text
