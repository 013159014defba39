"""Runs a `longspan` command, and writes its exit status to a file.

A training run can outlive the server, so there may be no parent process to collect the status.
"""

import sys
from pathlib import Path

from longspan.commands.cli import main

if __name__ == "__main__":
    status = 1
    try:
        status = main(sys.argv[2:])
    finally:
        Path(sys.argv[1]).write_text(str(status))
    sys.exit(status)
