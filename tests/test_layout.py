"""The shape of the source: which package may import which, and how much one folder holds."""

import ast
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

import longspan

SOURCE = Path(longspan.__file__).parent
MOST_MODULES = 15

# A module may import its own entry and those on later lines. The longest entry that fits is a module's own.
LAYERS = [
    "__main__ ui",
    "ui.jobs",
    "cli ui.values",
    "infer verify",
    "train",
    "train.objectives",
    "train.checkpoints train.events",
    "train.optim plan",
    "data",
    "data.templates",
    "data.reading models",
    "data.sources",
    "data.formats data.templates.prompting runners engine.trainer",
    "data.row options engine.prepare",
    "engine.backbone train.checkpoints.best",
    "engine.selfcheck engine.frequencies train.checkpoints.owner",
    "engine.engine train.checkpoints.names",
    "engine.planner",
    "engine.generation engine.shared_prefix engine.outputs",
    "engine.tiled",
    "engine.fused engine.settings engine.arguments",
    "engine.hf engine.offload launch",
    "parallel engine.tables",
    "attention",
    "bar terminal stopping streams files hubs",
    "errors devices addresses labels swap prefix_tree",
    "text engine cards",
]
LEVELS = {entry: level for level, line in enumerate(LAYERS) for entry in line.split()}


def entry_of(module):
    return max((entry for entry in LEVELS if f"{module}.".startswith(f"{entry}.")), key=len)


def imported_by(source):
    """Inside functions too. `from package import name` counts as the module `package.name`, which it may be."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            if name.startswith("longspan.") and name != "longspan.__version__":
                yield name.removeprefix("longspan.")


def upward_imports(module, source):
    own = entry_of(module)
    return [name for name in imported_by(source) if entry_of(name) != own and LEVELS[entry_of(name)] <= LEVELS[own]]


def modules():
    for path in sorted(SOURCE.rglob("*.py")):
        if path != SOURCE / "__init__.py":  # which offers `prepare` and `sft`, lazily
            yield ".".join(path.relative_to(SOURCE).with_suffix("").parts), path.read_text()


def test_imports_point_down_only():
    assert {module: found for module, source in modules() if (found := upward_imports(module, source))} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("engine.tiled.layer", "from longspan.engine.planner.choose import Planner"),
        ("parallel.ranks", "def late():\n    from longspan.launch import world"),
        ("infer.job", "import longspan.commands.verify"),
    ],
)
def test_an_import_that_points_up_or_sideways_is_noticed(module, source):
    assert upward_imports(module, source)


def test_data_imports_no_engine_but_for_its_command():
    data = {module: source for module, source in modules() if module.startswith("data.") and module != "data.command"}
    assert data
    assert not [x for source in data.values() for x in imported_by(source) if x.startswith(("engine", "models"))]


@pytest.mark.parametrize("package", sorted(x.parent for x in SOURCE.rglob("__init__.py")), ids=lambda x: x.name)
def test_a_package_is_small_and_its_docstring_names_what_is_in_it(package):
    names = {path.name for path in package.glob("*.py") if not path.name.startswith("_")}
    assert len(names) <= MOST_MODULES
    names |= {f"{path.parent.name}/" for path in package.glob("*/__init__.py")}
    said = ast.get_docstring(ast.parse((package / "__init__.py").read_text()))
    assert set(re.findall(r"\b\w+\.py\b", said)) <= names
    assert names <= set(re.findall(r"\w+(?:\.py|/)", said))


def test_what_the_benchmarks_and_examples_import_is_there():
    """No other test runs most of them."""
    paths = [path for folder in ("benchmarks", "examples") for path in (SOURCE.parents[1] / folder).rglob("*.py")]
    nodes = [
        node for path in paths for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
    ]
    names = {(x.module, alias.name) for x in nodes if x.module.startswith("longspan") for alias in x.names}
    assert len(names) > 20
    assert [each for each in names if not (hasattr(import_module(each[0]), each[1]) or find_spec(".".join(each)))] == []
