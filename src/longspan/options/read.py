"""Parses a command line, and the YAML file that it may name, into option names and unvalidated values."""

from pathlib import Path
from typing import Any

from longspan.options.kinds import FIELDS, forms, takes_several
from longspan.options.swift import ALIASES
from longspan.utils.errors import BadFlags, Refused
from longspan.utils.notices import notify


def read_command_line(words: list[str], problems: list[str] | None = None) -> dict[str, Any]:
    """Return the options on a command line by name. Flags override the YAML file, and `_gathered` handles repeats.

    An error for a flag with too few or too many values is appended to `problems`, or raised if `problems` is None.
    """
    positional: list[str] = []
    flags: list[tuple[str, list[str]]] = []
    values = positional
    for word in words:
        if word.startswith("--") and not any(map(str.isspace, word.partition("=")[0])):
            name, equals, value = word[2:].partition("=")
            values = [value] if equals else []
            flags.append((_normal(name), values))
        else:
            values.append(word)
    positional += [file for name, files in flags if name == "config" for file in files]  # ms-swift's way to give it
    if len(positional) > 1:
        raise Refused(f"Unexpected {positional[1]!r}. Only one YAML file may come before the flags.")
    given = read_config(Path(positional[0])) if positional else {}
    pairs, found = [], []
    for name, values in flags:
        if problem := _count_problem(name, values):
            found.append(problem)
        elif name != "config":
            pairs.append((name, _value(name, values)))
    if problems is not None:
        problems += found
    elif found:
        raise BadFlags(found)
    return given | _gathered(pairs)


def read_config(path: Path) -> dict[str, Any]:
    from longspan.options.yaml_file import read_pairs

    return _gathered([(_normal(name), value) for name, value in read_pairs(path)])


def _gathered(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Merge repeated options. Lists such as --dataset are joined. Otherwise the last value wins, with a note."""
    given: dict[str, Any] = {}
    for name, value in pairs:
        if name in given and takes_several(name):
            value = _listed(given[name]) + _listed(value)
        elif name in given and given[name] != value:
            notify(f"--{name} is given more than once, and only the last value counts.")
        given[name] = value
    return given


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _normal(name: str) -> str:
    name = name.replace("-", "_")
    return ALIASES.get(name, name)


def _count_problem(name: str, words: list[str]) -> str | None:
    if name == "config" and not words:
        return "--config needs a value: a YAML file."
    if name in FIELDS and not words and "true" not in forms(name):
        return f"--{name} needs a value. {FIELDS[name].description}"
    if name in FIELDS and len(words) > 1 and not takes_several(name):
        return f"--{name} takes one value, not {len(words)}. Put quotes around a value with spaces."
    return None


def _value(name: str, words: list[str]) -> Any:
    if not words:
        return True
    return words if takes_several(name) else " ".join(words)
