"""Follow a page of the manual: run its commands in order, on a tiny model and for a few steps."""

import os
import re
import runpy
import shlex
import sys
from pathlib import Path
from string import Template
from unittest import mock

CHECKOUT = Path(__file__).parents[1]
OTHER_PROGRAMS = {"pip", "git", "conda", "curl", "transformers", "vllm", "ollama", "llama-server"}
# Flags that shorten a command, unless the page gives them itself.
SHORTER = {x: {"--max_steps": "2"} for x in ("sft", "pt", "rlhf")} | {"infer": {"--max_new_tokens": "4"}}


def blocks_of(text):
    """Yield each code block's language and content, and the file that the text before it says to save it as."""
    for found in re.finditer(r"(?:save it as `(\S+)`:\s+)?```(\w+)\n(.*?)```", text, re.DOTALL):
        yield found[2], found[3], found[1]


def commands_of(block):
    """Yield each command's text. A command goes on after a backslash, and inside quotes."""
    command = ""
    for line in block.replace("\\\n", " ").splitlines(keepends=True):
        if (command := command + line).count("'") % 2 == 0:
            yield command
            command = ""


def follow(text, fixed, longspan):
    """Run the page's commands in the current folder, and return the words of each that `longspan(words)` was given.

    `fixed` has values for shell variables, such as MODEL, that replace those on the page.
    """
    variables, given = dict(fixed), []
    for language, block, name in blocks_of(text):
        if name:
            Path(name).write_text(block)
        for command in commands_of(block) if language == "sh" else ():
            if shlex.split(command, comments=True)[0] in OTHER_PROGRAMS:
                continue
            words, assigned = shlex.split(Template(command).substitute(variables), comments=True), {}
            while words and re.match(r"[A-Z_]+=", words[0]):
                assigned |= dict([words.pop(0).split("=", 1)])
            if not words:
                variables = variables | assigned | fixed
            elif words[0] == "python":
                with mock.patch.object(sys, "argv", words[1:]):
                    runpy.run_path(str(CHECKOUT / words[1]), run_name="__main__")
            else:
                assert words[0] == "longspan", command
                shorter = (x for pair in SHORTER.get(words[1], {}).items() if pair[0] not in words for x in pair)
                with mock.patch.dict(os.environ, assigned):
                    longspan([*words[1:], *shorter])
                given.append(words[1:])
    return given
