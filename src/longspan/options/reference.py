"""The manual's page of options: `python -m longspan.options.reference > docs/options.md`."""

from collections.abc import Iterator

from longspan.options.commands import COMMANDS
from longspan.options.help import describe_flag, flags_of
from longspan.options.schema import GROUPS, Group
from longspan.options.swift import FIXED, IGNORED

_OPENING = """\
# Options

<!-- Written by `make docs` from the schema. -->

The same names work as flags, in a YAML file and as keywords in Python. `--flag-name` works as well as `--flag_name`.
N is a whole number, X any number, and `...` stands for several values. `rlhf` and `plan` take all the groups below, and
`sft` all but Preference. Others take some of these. Each command also has [its own](#flags-of-one-command): see
`longspan COMMAND --help`."""


def reference() -> str:
    lines = [_OPENING]
    for title, group in GROUPS.items():
        lines += [f"\n## {title}\n", *_table(group)]
    lines.append("\n## Flags of one command")
    for command, group in COMMANDS.items():
        if group.model_fields:
            lines += [f"\n### `{command}`\n", *_table(group)]
    lines.append("\n## Accepted without effect\n\n| ms-swift's flag | Because |\n|---|---|")
    lines += [f"| `--{name}` | {why} |" for name, why in IGNORED.items()]
    lines.append("\n## Refused, with a remedy\n\n| ms-swift's flag | Unless it is | Instead |\n|---|---|---|")
    lines += [f"| `--{name}` | {' or '.join(accepted)} | {remedy}. |" for name, (accepted, remedy) in FIXED.items()]
    return "\n".join(lines)


def _table(group: type[Group]) -> Iterator[str]:
    yield "| Flag | Takes | Meaning |\n|---|---|---|"
    for name in flags_of(group):
        takes, text = describe_flag(name)
        yield f"| `--{name}` | {takes.replace('|', ', ')} | {text.replace('<', '&lt;')} |"


if __name__ == "__main__":
    print(reference())
