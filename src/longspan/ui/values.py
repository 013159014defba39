"""Converts between the form's fields, the options of `sft`, its command line and its YAML file."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from longspan.options.kinds import forms, takes_several
from longspan.options.objectives import command_for
from longspan.options.read import read_config
from longspan.options.resolve import check_values
from longspan.options.schema import SftOptions
from longspan.ui.objective import OBJECTIVE, TASK, from_choice, to_choice
from longspan.utils.errors import Refused
from longspan.utils.notices import collected

Shown = str | bool  # what a field holds

SHARE_ROWS = "share_rows"  # the checkbox for sequence parallelism, which is not an option
SIZE = "sequence_parallel_size"
VERBATIM = ("system",)  # options whose leading and trailing spaces are kept


def is_switch(name: str) -> bool:
    return SftOptions.model_fields[name].annotation is bool


def choices(name: str) -> list[str]:
    """The fixed choices of an option, such as "auto". The option may also take other values, such as a number."""
    return [] if takes_several(name) else [form for form in forms(name) if not form.isupper()]


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(str, value))
    if isinstance(value, dict | bool):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def as_typed(name: str, text: str) -> str:
    """The value in the box of option `name`. The user may have pasted the flag too, from a message's advice."""
    return text.strip().removeprefix(f"--{name} ").strip()


def to_fields(options: dict[str, Any]) -> dict[str, Shown]:
    """The value of every field for `options`. An absent option gives an empty box, or a switch's or list's default."""
    fields: dict[str, Shown] = {}
    for name, field in SftOptions.model_fields.items():
        value = options.get(name, field.default if choices(name) else None)
        fields[name] = bool(value) if is_switch(name) else as_text(value)
    del fields[TASK]
    shares = options.get(SIZE, 1) > 1
    return fields | {OBJECTIVE: to_choice(options), SHARE_ROWS: shares, SIZE: fields[SIZE] if shares else "2"}


def from_fields(fields: dict[str, Shown | None]) -> dict[str, Any]:
    """The options that the form sets, checked as the command line checks them."""
    untouched, given = to_fields({}), dict[str, Any]()
    for name in (name for name in SftOptions.model_fields if name != TASK):
        value = fields[name]
        if isinstance(value, str) and name not in VERBATIM:
            value = as_typed(name, value)
        if value not in (None, "", untouched[name]):
            several = isinstance(value, str) and takes_several(name)
            given[name] = [line.strip() for line in str(value).split("\n") if line.strip()] if several else value
    given |= from_choice(given.get(OBJECTIVE))
    given[SIZE] = (fields[SIZE] or 1) if fields[SHARE_ROWS] else None
    with collected():  # hide notes: this runs at every keystroke, and Check and Start show them anyway
        options = check_values(given).model_dump(mode="json", exclude_unset=True)
    if options.get(SIZE) == 1:
        raise Refused("Sequence parallelism needs 2 devices or more. Raise the number, or switch it off.")
    return options


def code_in(options: dict[str, Any]) -> list[str]:
    """The options that run someone's Python code, as they would stand on the command line."""
    found = [f"--external_plugins {file}" for file in options.get("external_plugins", ())]
    found += [f"--reward_funcs {name}" for name in options.get("reward_funcs", ()) if ":" in name]
    return found + ["--trust_remote_code"] * bool(options.get("trust_remote_code"))


def to_flags(options: dict[str, Any]) -> list[str]:
    """Turn options into command-line words. A value that begins with "-" is written as --name=value."""
    words = []
    for name, value in options.items():
        values = list(map(str, value)) if isinstance(value, list) else [as_text(value)]
        if not any(each.startswith("-") for each in values):
            words += [f"--{name}", *values]
        elif len(values) == 1:
            words.append(f"--{name}={values[0]}")
        else:
            raise Refused(f"A value begins with -, like a flag. If it is a file, put ./ before it.\n--{name}")
    return words


def training_words(options: dict[str, Any]) -> list[str]:
    return [command_for(options), *to_flags(options)]


def command_line(words: Sequence[str]) -> str:
    """The command as shell text, for people to read and paste. The server never runs this text."""
    return shlex.join(["longspan", *words])


def to_yaml(options: dict[str, Any]) -> str:
    return yaml.safe_dump(options, sort_keys=False, allow_unicode=True)


def from_yaml(path: Path, name: str) -> tuple[dict[str, Any], list[str]]:
    """Read an uploaded config, which errors call `name`. Return its options, and notes on what the form cannot hold."""
    try:
        with collected() as notices:
            options = check_values(read_config(path)).model_dump(mode="json", exclude_unset=True)
    except Refused as error:
        raise Refused(str(error).replace(str(path), name)) from None
    defaults = SftOptions()
    empty = (x for x, value in options.items() if value in ("", []) and value != getattr(defaults, x))
    return options, notices + [f"This flag is empty in the file, so the form uses its default.\n--{x}" for x in empty]
