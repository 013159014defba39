"""Which values each option takes, in the words that the help uses. They are derived from the option's type."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from longspan.options.commands import COMMANDS
from longspan.options.group import Group
from longspan.options.schema import SftOptions

_GROUPS: list[type[Group]] = [SftOptions, *(command.options for command in COMMANDS.values())]
FIELDS = {field.alias or name: field for group in _GROUPS for name, field in group.model_fields.items()}
_WORDS = {bool: ["true", "false"], int: ["N"], float: ["X"], str: ["TEXT"], dict: ["JSON"], NoneType: []}


def flags_of(group: type[Group]) -> list[str]:
    return [field.alias or name for name, field in group.model_fields.items()]


def takes_several(name: str) -> bool:
    field = FIELDS.get(name)
    return field is not None and get_origin(field.annotation) is list


def forms(name: str) -> list[str]:
    """Return the values that an option takes: literals, or N (whole number), X (any number), TEXT or JSON."""
    found = _forms(FIELDS[name].annotation)
    return [form for form in found if form != "N" or "X" not in found]


def _forms(kind: Any) -> list[str]:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return list(map(str, arguments))
    if origin in (Annotated, list):
        return _forms(arguments[0])
    if origin in (Union, UnionType):
        return [form for argument in arguments for form in _forms(argument)]
    return _WORDS[origin or kind]
