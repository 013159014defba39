"""The `longspan` command. Options are checked before torch is imported, so help and typos are answered at once."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from longspan import __version__
from longspan.errors import Failed, Refused, explain
from longspan.options.commands import COMMANDS
from longspan.options.help import command_help
from longspan.options.read import read_command_line
from longspan.options.resolve import check_command_values

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"  # spares a CPU run half its page faults; PyTorch reads it as it is imported
_FUNCTIONS = {
    "sft": "longspan.train.run:sft",
    "plan": "longspan.plan.command:plan",
    "verify": "longspan.verify.command:verify",
    "data": "longspan.data.command:data",
    "infer": "longspan.infer.command:infer",
    "eval": "longspan.infer.command:evaluate",
    "export": "longspan.infer.export:export",
    "web-ui": "longspan.ui.command:web_ui",
}
_VERDICTS = {"plan": "fits", "verify": "matches"}  # the part of the result that the exit status tells


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 failed, 2 refused, 130 interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a user's text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.platform == "linux" and "torch" not in sys.modules:
        os.environ.setdefault(HUGE_PAGES, "1")
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except (Refused, Failed, KeyboardInterrupt) as error:
        explain(error)
        return 2 if isinstance(error, Refused) else 1 if isinstance(error, Failed) else 130


def _run(words: list[str]) -> int:
    if words[:2] == ["megatron", "sft"]:
        words = words[1:]
    command = words[0] if words and words[0] not in ("-h", "--help") else None
    if words == ["--version"]:
        print(f"longspan {__version__}")
    elif command not in (*COMMANDS, None):
        raise Refused(f"There is no command {command!r}. Use `longspan sft`, or another: see `longspan --help`.")
    elif command is None or {"-h", "--help"} & set(words):
        print(command_help(command))
    else:
        check_command_values(given := read_command_line(words[1:]), COMMANDS[command])
        module, _, name = _FUNCTIONS[command].partition(":")
        result = getattr(import_module(module), name)(**given)
        return int(command in _VERDICTS and not result[_VERDICTS[command]])
    return 0
