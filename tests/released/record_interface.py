"""Print a release's flags, as `interface.json` has them.

python -m tests.released.record_interface PATH/TO/src > tests/released/interface.json
"""

import json
import sys


def flags():
    """Each command's flags, with their literal values and their default; and the flags that are only translated."""
    from longspan.options import swift
    from longspan.options.commands import COMMANDS
    from longspan.options.help import flags_of
    from longspan.options.kinds import FIELDS, forms

    return {
        "commands": {command: flags_of(each.options) for command, each in COMMANDS.items()},
        "flags": {name: [forms(name), field.default] for name, field in FIELDS.items()},
        "translated": [*swift.ALIASES, *swift.IGNORED, *swift.FIXED, *swift.SWITCHES],
    }


def main():
    sys.path.insert(0, sys.argv[1])
    sections = []
    for title, entries in flags().items():
        if isinstance(entries, dict):
            lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
            sections.append(f"{json.dumps(title)}: {{\n{lines}\n}}")
        else:
            sections.append(f"{json.dumps(title)}: {json.dumps(entries)}")
    print("{" + ",\n".join(sections) + "}")


if __name__ == "__main__":
    main()
