"""The `longspan` command. Options are checked before torch is imported, so help and typos are answered at once."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from longspan import __version__
from longspan.options.commands import COMMANDS
from longspan.options.help import command_help
from longspan.options.read import read_command_line
from longspan.options.resolve import check_command_values
from longspan.utils.errors import BadFlags, Failed, Refused, explain
from longspan.utils.notices import collected
from longspan.utils.streams import drop_unwritten_output, fill_closed_descriptors, lossy_output
from longspan.utils.text import printable

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"  # halves a CPU run's page faults; must be set before torch is imported


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Returns the exit status: 0 done, 1 failed, 2 refused, 130 interrupted, 141 broken pipe."""
    fill_closed_descriptors()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a user's text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.platform == "linux" and "torch" not in sys.modules:
        os.environ.setdefault(HUGE_PAGES, "1")
    if "pyarrow" not in sys.modules:  # pyarrow's default allocator reserves 1 GiB, which counts against `ulimit -v`
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except (Refused, Failed, KeyboardInterrupt) as error:
        explain(error)
        return 2 if isinstance(error, Refused) else 1 if isinstance(error, Failed) else 130
    except BrokenPipeError:
        return 141
    finally:
        drop_unwritten_output()


def _run(words: list[str]) -> int:
    if words[:2] in (["megatron", "sft"], ["megatron", "rlhf"]):
        words = words[1:]
    command = words[0] if words and words[0] not in ("-h", "--help") else None
    if words == ["--version"]:
        _print(f"longspan {__version__}")
    elif command not in (*COMMANDS, None):
        raise Refused(f"There is no command {command!r}. Use `longspan sft`, or another: see `longspan --help`.")
    elif command is None or {"-h", "--help"} & set(words):
        _print(command_help(command))
    else:
        given = _read_flags(command, words[1:])
        module, _, name = COMMANDS[command].function.partition(":")
        result = getattr(import_module(module), name)(**given)
        return int(bool(verdict := COMMANDS[command].verdict) and not result[verdict])
    return 0


def _read_flags(command: str, words: list[str]) -> dict[str, Any]:
    problems: list[str] = []
    with collected() as notices:
        given = read_command_line(words, problems)
    try:
        with collected():  # drop the notes: the command checks the flags again and gives them then
            check_command_values(given, COMMANDS[command].options, command)
    except BadFlags as error:
        problems += error.problems
    if problems:
        raise BadFlags(problems)
    with lossy_output():
        for notice in notices:
            print(f"note: {printable(notice)}", file=sys.stderr)
    return given


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has all the output that it wants
        pass
    except OSError as error:
        raise Failed(f"Cannot write to standard output: {error.strerror}.") from error
