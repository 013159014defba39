"""Generates the reference of all flags: `python -m tools.options > docs/options.md`."""

from collections.abc import Iterable, Iterator

from longspan.options.commands import COMMANDS
from longspan.options.group import Group
from longspan.options.help import describe_flag
from longspan.options.kinds import flags_of
from longspan.options.schema import GROUPS
from longspan.options.swift import FIXED, IGNORED

_OPENING = """\
# Options

<!-- Written by `make docs` from the schema. -->

The same names work as flags, in a YAML file and as keywords in Python. `--flag-name` works as well as `--flag_name`.
N is a whole number, X is any number, and `...` stands for several values. `rlhf` and `plan` take all the groups below,
and `sft` takes all but Preference and Sampling. The other commands use only some of these flags. Each command also has
[flags of its own](#flags-of-one-command). `longspan COMMAND --help` lists all that a command uses.
A length in tokens may be written as `32768`, `32,768` or `32k`, where k is 1024."""


def reference() -> str:
    lines = [_OPENING]
    for title, group in GROUPS.items():
        lines += [f"\n## {title}\n", *_table(group)]
    lines.append("\n## Flags of one command")
    for name, command in COMMANDS.items():
        lines += [f"\n### `{name}`\n", *_table(command.options)]
    lines.append("\n## Accepted without effect\n\n| Flags of ms-swift, transformers or TRL | Because |\n|---|---|")
    lines += _grouped((f"`--{name}`", why) for name, why in IGNORED.items())
    lines.append(
        "\n## Refused, with a remedy\n\n"
        "A value in brackets is accepted, because it describes what longspan does anyway.\n"
    )
    lines.append("| Flags of ms-swift, transformers or TRL | Instead |\n|---|---|")
    lines += _grouped(
        (f"`--{name}`" + (f" ({', '.join(accepted)})" if accepted else ""), f"{remedy}.")
        for name, (accepted, remedy) in FIXED.items()
    )
    return "\n".join(lines)


def _grouped(flags: Iterable[tuple[str, str]]) -> list[str]:
    """Return table rows from (flag, text) pairs. Flags that have the same text share a row."""
    names: dict[str, list[str]] = {}
    for name, text in flags:
        names.setdefault(text, []).append(name)
    return [f"| {', '.join(each)} | {text} |" for text, each in names.items()]


def _table(group: type[Group]) -> Iterator[str]:
    yield "| Flag | Takes | Meaning |\n|---|---|---|"
    for name in flags_of(group):
        takes, text = describe_flag(name)
        yield f"| `--{name}` | {takes.replace('|', ', ')} | {text.replace('<', '&lt;')} |"


if __name__ == "__main__":
    print(reference())
