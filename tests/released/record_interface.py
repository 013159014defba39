"""Print a release's modules and names, with their parameters, as `interface.json` has them.

    python -m tests.released.record_interface PATH/TO/src > tests/released/interface.json

It reads the source of that release, and imports only its options.
"""

import ast
import json
import sys
from pathlib import Path


def parameters(function):
    """Their names in order, with * before those that must be given by name, and = after those that have a default."""
    arguments = function.args
    required = len(arguments.args) - len(arguments.defaults)
    found = [x.arg if at < required else f"{x.arg}=" for at, x in enumerate(arguments.args)]
    for x, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found.append(f"*{x.arg}=" if default else f"*{x.arg}")
    return [name for name in found if name not in ("self", "cls") and not name.startswith("_")]


def is_public(name):
    return not name.startswith("_")


def describe_class(node):
    """Each member's parameters, or None for an attribute. `()` stands for the constructor."""
    members, fields = {}, []
    for item in node.body:
        if isinstance(item, ast.AnnAssign) and is_public(item.target.id):
            members[item.target.id] = None
            fields.append(f"{item.target.id}=" if item.value else item.target.id)
        elif isinstance(item, ast.FunctionDef) and item.name == "__init__":
            members["()"] = parameters(item)
        elif isinstance(item, ast.FunctionDef) and is_public(item.name):
            is_property = any("property" in ast.unparse(x) for x in item.decorator_list)
            members[item.name] = None if is_property else parameters(item)
    origins = " ".join(map(ast.unparse, [*node.bases, *node.decorator_list]))
    if "NamedTuple" in origins or "dataclass" in origins:
        members["()"] = fields
    return members


def describe_module(path):
    names = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            names[node.name] = {"()": parameters(node)}
        elif isinstance(node, ast.ClassDef):
            names[node.name] = describe_class(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                names |= {x.id: {} for x in ast.walk(target) if isinstance(x, ast.Name)}
    return {name: members for name, members in names.items() if is_public(name)}


def flags():
    """Each command's flags, with their literal values and their default; and the flags that are only translated."""
    from longspan.options import swift
    from longspan.options.commands import COMMANDS
    from longspan.options.help import flags_of
    from longspan.options.kinds import FIELDS, forms

    return {
        "commands": {command: flags_of(group) for command, group in COMMANDS.items()},
        "flags": {name: [forms(name), field.default] for name, field in FIELDS.items()},
        "translated": [*swift.ALIASES, *swift.IGNORED, *swift.FIXED],
    }


def main():
    source = Path(sys.argv[1])
    sys.path.insert(0, str(source))
    modules = {}
    for path in sorted(source.rglob("*.py")):
        name = ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
        modules[name] = describe_module(path)
    sections = []
    for title, entries in (flags() | {"modules": modules}).items():
        if isinstance(entries, dict):
            lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
            sections.append(f"{json.dumps(title)}: {{\n{lines}\n}}")
        else:
            sections.append(f"{json.dumps(title)}: {json.dumps(entries)}")
    print("{" + ",\n".join(sections) + "}")


if __name__ == "__main__":
    main()
