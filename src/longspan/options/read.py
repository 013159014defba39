"""From a command line, and the YAML file that it may begin with, to names and unchecked values."""

from pathlib import Path
from typing import Any

from longspan.errors import Refused
from longspan.files import user_path
from longspan.options.kinds import FIELDS, forms, takes_several
from longspan.options.swift import ALIASES


def read_command_line(words: list[str]) -> dict[str, Any]:
    """Flags override the file, and a later flag overrides an earlier one."""
    positional: list[str] = []
    flags: dict[str, list[str]] = {}
    values = positional
    for word in words:
        if word.startswith("--") and not any(map(str.isspace, word.partition("=")[0])):
            name, equals, value = word[2:].partition("=")
            values = flags[_normal(name)] = [value] if equals else []
        else:
            values.append(word)
    if len(positional) > 1:
        raise Refused(f"Unexpected {positional[1]!r}. Only one YAML file may come before the flags.")
    given = read_config(Path(positional[0])) if positional else {}
    return given | {name: _value(name, values) for name, values in flags.items()}


def read_config(path: Path) -> dict[str, Any]:
    import yaml

    try:
        with user_path(path).open("rb") as file:
            content = yaml.safe_load(file)
    except OSError as error:
        raise Refused(f"Cannot read the config {path}: {error.strerror}. Give a YAML file, or only flags.") from error
    except yaml.YAMLError as error:
        raise Refused(f"{path} is not valid YAML: {' '.join(str(error).split())}. Mend that line.") from error
    if not isinstance(content, dict):
        raise Refused(f"{path} holds no options. Write one `name: value` to a line, such as `max_length: 32768`.")
    return {_normal(str(name)): value for name, value in content.items()}


def _normal(name: str) -> str:
    name = name.replace("-", "_")
    return ALIASES.get(name, name)


def _value(name: str, words: list[str]) -> Any:
    known = name in FIELDS
    if not words:
        if known and "true" not in forms(name):
            raise Refused(f"--{name} needs a value. See `longspan sft --help`.")
        return True
    if takes_several(name):
        return words
    if known and len(words) > 1:
        raise Refused(f"--{name} takes one value, not {len(words)}. Put quotes around a value with spaces.")
    return " ".join(words)
