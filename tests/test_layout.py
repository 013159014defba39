"""The shape of the source: one order of imports, and one place for what depends on the objective."""

import ast
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import longspan

SOURCE = Path(longspan.__file__).parent
FILES = {path.relative_to(SOURCE).as_posix(): path.read_text() for path in SOURCE.rglob("*.py")}
# A package imports only itself and packages further right. Two that share a place do not import each other.
ORDER = "ui commands serving train+evaluation sizing objectives models+dataset options runs engine launch parallel"
PLACES = {
    name: place
    for place, names in enumerate(f"{ORDER} attention batch+scores utils".split())
    for name in names.split("+")
}


def upward_imports(path, text):
    own, imported = path.partition("/")[0], re.findall(r"(?m)^ *(?:from|import) longspan(?:\.| import )(\w+)", text)
    return [name for name in imported if name not in (own, "__version__") and PLACES.get(name, -1) <= PLACES[own]]


def test_imports_point_one_way():
    assert [(path, name) for path, text in FILES.items() if "/" in path for name in upward_imports(path, text)] == []
    assert upward_imports("models/x.py", "from longspan.dataset.rows import Rows\nfrom longspan import sft") == [
        "dataset",
        "sft",
    ]


def test_few_files_outside_objectives_know_which_objective_runs():
    kinds = re.compile(r"rlhf_type|\b(dpo|kto|orpo|simpo|cpo)\b", re.IGNORECASE)
    assert (
        len([path for path, text in FILES.items() if not path.startswith("objectives/") and kinds.search(text)]) <= 10
    )


def test_what_the_benchmarks_and_examples_import_is_there():
    """No other test runs most of them."""
    paths = [path for folder in ("benchmarks", "examples") for path in (SOURCE.parents[1] / folder).rglob("*.py")]
    nodes = [
        node for path in paths for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
    ]
    names = {(x.module, alias.name) for x in nodes if x.module.startswith("longspan") for alias in x.names}
    assert len(names) > 20
    assert [each for each in names if not (hasattr(import_module(each[0]), each[1]) or find_spec(".".join(each)))] == []
