"""The entries in the list of runs. Each says what tells its run from the others."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longspan.options.schema import SftOptions
from longspan.ui.jobs.progress import last_values
from longspan.ui.jobs.runs import Run
from longspan.ui.language import translate
from longspan.ui.values import as_text
from longspan.utils.files import user_path

_SOURCES = ("resume_from_checkpoint", "adapters", "model")  # the options that may name a parent's checkpoint
_SHOWN_ELSEWHERE = {*_SOURCES, "dataset", "output_dir", "add_version", "run_name"}
_MOST_DIFFERENCES, _LONGEST_VALUE = 4, 30


def numbered(runs: Sequence[Run]) -> dict[Run, str]:
    """A short name for each of `runs`, which come newest first. The oldest is #1."""
    return {run: f"#{len(runs) - at} {run.name}" for at, run in enumerate(runs)}


def entries(runs: Sequence[Run], language: str) -> list[tuple[str, str]]:
    """Each run's text in the list, and its folder's name."""
    names, options = numbered(runs), {run: run.options for run in runs}
    writers = {run.results(): run for run in runs}  # of two entries for one folder, the older one made it
    on_data = defaultdict(list)
    for each in options.values():
        on_data[as_text(each.get("dataset"))].append(each)
    differing = {data: _differing(alike) for data, alike in on_data.items()}

    def entry(run: Run) -> str:
        own, output = options[run], run.output()
        lines = [
            f"{names[run]} · {translate(run.state(), language)}",
            ", ".join(Path(name).name for name in own.get("dataset", [])),
            _figures(run, language),
            _values(own, differing[as_text(own.get("dataset"))], language),
        ]
        source = user_path(next(filter(None, map(own.get, _SOURCES)), "")).absolute()
        if (parent := writers.get(source.parent) or writers.get(source)) and parent.folder < run.folder:
            lines.append(translate("from {run}, {name}", language).format(run=names[parent], name=source.name))
        return "\n".join(filter(None, [*lines, str(Path(*output.parts[-2:])) if output else "", run.started]))

    return [(entry(run), run.folder.name) for run in runs]


def _figures(run: Run, language: str) -> str:
    """The latest loss. For a run that is rewarded, the reward: its loss stays near 0."""
    values = last_values(folder) if (folder := run.results()) else {}
    key = "reward" if "reward" in values else "loss"
    found = ((key, values.get(key)), ("validation", values.get(f"eval_{key}")))
    return ", ".join(f"{translate(name, language)} {value:.4g}" for name, value in found if value is not None)


def _differing(alike: Sequence[dict[str, Any]]) -> list[str]:
    """The options in which runs on the same data differ."""
    names = {name for options in alike for name in options} - _SHOWN_ELSEWHERE
    return [name for name in SftOptions.model_fields if name in names and len({_value(x, name) for x in alike}) > 1]


def _value(options: dict[str, Any], name: str) -> str:
    return as_text(options.get(name, SftOptions.model_fields[name].default))


def _values(options: dict[str, Any], names: Sequence[str], language: str) -> str:
    names, shown = sorted(names, key=lambda name: name not in options), []  # what the user set comes first
    for name in names[:_MOST_DIFFERENCES]:
        value = " ".join(_value(options, name).split()) or translate("default", language)
        shown.append(f"{name} {value if len(value) <= _LONGEST_VALUE else '…' + value[-_LONGEST_VALUE:]}")
    return ", ".join(shown) + ", …" * (len(names) > _MOST_DIFFERENCES)
