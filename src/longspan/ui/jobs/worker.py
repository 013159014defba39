"""The process that `Commands.call` starts. It prints each result as a JSON line on stdout, and all else on stderr."""

import json
import sys
from contextlib import redirect_stdout
from importlib import import_module

from longspan.utils.errors import Failed, Refused, explain

if __name__ == "__main__":
    module, name, values = sys.argv[1:]
    results = sys.stdout
    try:
        with redirect_stdout(sys.stderr):
            for result in getattr(import_module(module), name)(*json.loads(values)):
                print(json.dumps(result), file=results, flush=True)
    except (Refused, Failed) as error:
        explain(error)
        sys.exit(1)
