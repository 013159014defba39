"""The text of `longspan sft --help`."""

import shutil
import textwrap

from longspan.options.kinds import forms, takes_several
from longspan.options.schema import GROUPS
from longspan.options.swift import ALIASES

_INTRODUCTION = """\
usage: longspan sft [CONFIG.yaml] --model MODEL --dataset FILE [FILE ...] [--flag VALUE ...]

Fine-tune a Hugging Face language model on long text, with exact gradients.
Flags are ms-swift's; --flag-name works as well as --flag_name. They override the YAML file."""
_INDENT = 36


def sft_help() -> str:
    width = min(max(shutil.get_terminal_size((120, 24)).columns, 72), 120)
    lines = [_INTRODUCTION]
    for title, group in GROUPS.items():
        lines += ["", f"{title}:"]
        for name, field in group.model_fields.items():
            flag = f"  --{name} {'|'.join(forms(name))}{' ...' if takes_several(name) else ''}"
            text = str(field.description)
            if field.default not in (None, "", []):
                default = " ".join(field.default) if isinstance(field.default, list) else str(field.default).lower()
                text += f" Default: {default}."
            text += "".join(f" Also --{alias}." for alias, target in ALIASES.items() if target == name)
            wrapped = textwrap.wrap(text, width - _INDENT, break_on_hyphens=False)
            lines.append(flag.ljust(_INDENT) + wrapped.pop(0) if len(flag) < _INDENT - 1 else flag)
            lines += [" " * _INDENT + line for line in wrapped]
    return "\n".join(lines)
