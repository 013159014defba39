"""The `longspan` command. Options are checked before torch is imported, so help and typos are answered at once."""

import io
import sys
from collections.abc import Sequence

from longspan import __version__
from longspan.errors import Failed, Refused, explain
from longspan.options.help import sft_help
from longspan.options.read import read_command_line
from longspan.options.resolve import check_values


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 failed, 2 refused, 130 interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a user's text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(list(sys.argv[1:] if arguments is None else arguments))
    except (Refused, Failed, KeyboardInterrupt) as error:
        explain(error)
        return 2 if isinstance(error, Refused) else 1 if isinstance(error, Failed) else 130
    return 0


def _run(words: list[str]) -> None:
    if words[:2] == ["megatron", "sft"]:
        words = words[1:]
    if words == ["--version"]:
        print(f"longspan {__version__}")
    elif words and words[0] not in ("sft", "-h", "--help"):
        raise Refused(f"There is no command {words[0]!r} in this version. The one command is `longspan sft`.")
    elif not words or {"-h", "--help"} & set(words):
        print(sft_help())
    else:
        given = read_command_line(words[1:])
        check_values(given)
        from longspan.train.run import sft

        sft(**given)
