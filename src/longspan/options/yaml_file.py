"""Reads a YAML config as (name, value) pairs. Repeated names are kept, and values are read as on a command line."""

import re
from pathlib import Path
from typing import Any

import yaml

from longspan.utils.errors import Refused, first_line
from longspan.utils.files import user_path

_TAG = "tag:yaml.org,2002:"
_MOST_VALUES = 1_000_000  # counted with YAML aliases expanded, because a few lines of aliases can stand for billions
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?0[0-9_]+|.*:.*")


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 0123 as 83, 1:30 as 90 and 2024-01-02 as a date. Here they stay text, as on a command line."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_number = node.tag in (f"{_TAG}int", f"{_TAG}float")
        if node.tag == f"{_TAG}timestamp" or (is_number and _OCTAL_OR_BASE_60.fullmatch(node.value)):
            return node.value
        return super().construct_object(node, deep)


def read_pairs(path: Path) -> list[tuple[str, Any]]:
    """Return the file's entries in order. Entries from a merge key (<<) come first, unless the file overrides them."""
    try:
        with user_path(path).open("rb") as file:
            loader = _Loader(file)
            root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise Refused(f"{path} holds no options. Write one `name: value` to a line, such as `max_length: 32768`.")
        _check_values(root, path)
        own = [(key, value) for key, value in root.value if key.tag != f"{_TAG}merge"]
        names = {key.value for key, _ in own if isinstance(key, yaml.ScalarNode)}
        merged = [(str(name), value) for name, value in loader.construct_document(root).items() if name not in names]
        return merged + [(key.value, loader.construct_document(value)) for key, value in own]
    except Refused:
        raise
    except OSError as error:
        raise Refused(f"Cannot read the config {path}: {error.strerror}. Give a YAML file, or only flags.") from error
    except RecursionError:
        raise Refused(f"{path} is nested too deeply. Check its brackets.") from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise Refused(f"{path} is not valid YAML{line}: {problem}. Mend that line.") from error
    except (yaml.YAMLError, ValueError, TypeError, KeyError) as error:  # a bad tag such as !!int raises the last three
        raise Refused(f"{path} is not valid YAML: {first_line(error)}. Mend the file.") from error


def _check_values(root: yaml.MappingNode, path: Path) -> None:
    waiting, count = [value for _, value in root.value], 0
    while waiting:
        node, count = waiting.pop(), count + 1
        if count + len(waiting) > _MOST_VALUES:
            raise Refused(f"{path} has over {_MOST_VALUES:,} values with its aliases written out. Use fewer aliases.")
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if len(set(keys)) < len(keys):
                line = node.start_mark.line + 1
                raise Refused(f"{path} has a key twice in the mapping at line {line}, and one would be lost. Keep one.")
            waiting += [each for pair in node.value for each in pair]
