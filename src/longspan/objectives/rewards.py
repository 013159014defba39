"""Finds the reward functions that `--reward_funcs` names."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from longspan.options.schema import WorkloadOptions
from longspan.scores.functions import IN_PYTHON, Function, find_metrics, run_file
from longspan.scores.metrics import BUILT_IN, Metric, Sample
from longspan.utils.errors import Refused, first_line
from longspan.utils.files import user_path
from longspan.utils.swap import swapped_item

DEFAULT, FORMAT = "answer", "format"

_FORMAT = re.compile(r"\s*<think>((?!</?think>).)*</think>\s*<answer>((?!</?answer>).)*</answer>\s*", re.DOTALL)
_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)


def find_rewards(
    options: WorkloadOptions, columns: Collection[str], given: Mapping[str, Function]
) -> dict[str, Metric]:
    """Return the rewards by name, in the order of `--reward_funcs`. `given` has the functions from Python."""
    plugins, rewards = _plugins(options), dict[str, Metric]()
    for name in options.reward_funcs or ([] if options.reward_model else [DEFAULT]):
        if name in plugins:
            found = find_metrics([_in_trl_form(name, plugins[name], options)], columns)
        elif name in (DEFAULT, FORMAT):
            found = {name: _fitting if name == DEFAULT else _has_format}
        elif name.startswith(IN_PYTHON) and name not in given:
            raise Refused(f"The reward {name.removeprefix(IN_PYTHON)} was given in Python. Give reward_funcs again.")
        else:
            found = find_metrics([given.get(name, name)], columns)
        if twice := found.keys() & rewards.keys():
            raise Refused(f"Two rewards are called {twice.pop()}. Keep one, or rename your function.")
        rewards |= found
    return rewards


def without_answer_tags(said: str) -> str:
    """The reward `format` asks for <answer> tags, which must not count against the answer in them."""
    return found[1].strip() if (found := _ANSWER.search(said)) else said


def _fitting(samples: Sequence[Sample]) -> list[float | None]:
    """Use the score that fits each kind of row. A short answer gets F1: a list of guesses would pass `answer_match`."""
    names = [next(iter(x.expected.fitting), "f1").replace("answer_match", "f1") for x in samples]
    return [BUILT_IN[name]([sample])[0] for name, sample in zip(names, samples, strict=True)]


def _has_format(samples: Sequence[Sample]) -> list[float | None]:
    return [float(bool(_FORMAT.fullmatch(x.completion))) for x in samples]


def _plugins(options: WorkloadOptions) -> dict[str, Any]:
    """Run the files of `--external_plugins`, and return the classes that they register.

    The files import their base class and their registry from ms-swift, so a small module stands in for it meanwhile.
    """
    swift, classes = ModuleType("swift"), dict[str, Any]()

    class Reward:
        def __init__(self, args: Any = None, **_: Any) -> None:
            self.args = args

    vars(swift).update(ORM=Reward, AsyncORM=Reward, orms=classes, plugin=swift, rewards=swift)
    with ExitStack() as stack:
        for name in ("swift", "swift.plugin", "swift.rewards"):
            stack.enter_context(swapped_item(sys.modules, name, swift))
        for file in options.external_plugins:
            if not (path := user_path(file).resolve()).is_file():
                raise Refused(f"Cannot find {file} of --external_plugins. Check its path.")
            run_file(path)
    return classes


def _in_trl_form(name: str, kind: Callable[..., Any], options: WorkloadOptions) -> Function:
    """ms-swift's classes take the replies as text, and the conversation with the reply as `messages`."""
    try:
        reward = kind(args=options) if "args" in inspect.signature(kind).parameters else kind()
    except Exception as error:
        raise Refused(f"Cannot create the reward {name} ({first_line(error)}). Mend its class.") from error

    def function(prompts: list[Any], completions: list[Any], **columns: Any) -> Any:
        texts = [x if isinstance(x, str) else x[0]["content"] for x in completions]
        earlier = [[{"role": "user", "content": x}] if isinstance(x, str) else x for x in prompts]
        messages = [[*x, {"role": "assistant", "content": text}] for x, text in zip(earlier, texts, strict=True)]
        return reward(texts, **columns | {"messages": messages})

    function.__name__ = name
    return function
