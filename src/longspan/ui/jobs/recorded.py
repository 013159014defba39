"""`longspan`, leaving its exit status in a file. A run outlives the server, so no parent is there to collect it."""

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
