"""Runs a converter in a child process, and stops it when a file takes too much memory or time."""

import io
import os
import pickle
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import psutil

from longspan.batch.row import BadRow
from longspan.utils.errors import Refused, first_line
from longspan.utils.text import sized

LARGEST_FILE = 2**28  # bytes. For a zipped format such as .docx, it also limits the unpacked size
MOST_MEMORY = 2**30  # the bytes of RAM that converting one file may take
MOST_SECONDS = 120  # processor time for one file, so that a busy machine refuses no more files than an idle one

_ONE_AT_A_TIME = threading.Lock()


def convert(converter: str, content: bytes, *arguments: Any) -> Any:
    """Return what `converter`, such as "pdf:read_pdf", makes of a file's content. Raises `BadRow` for a bad file."""
    if max(len(content), _unpacked_size(content)) > LARGEST_FILE:
        raise BadRow(f"is over the limit of {sized(LARGEST_FILE)} for one file when it is unpacked. Divide it")
    return call(converter, content, *arguments)


def call(converter: str, *arguments: Any) -> Any:
    """Like `convert`, for a converter that opens the file itself."""
    with _ONE_AT_A_TIME, ThreadPoolExecutor(1) as talker:
        if _child().poll() is not None:
            _child.cache_clear()
        child = _child()
        try:
            began = sum(child.cpu_times()[:2])
            answer = talker.submit(_ask, child, (converter, *arguments))
            while not wait([answer], timeout=0.02).done:
                if child.memory_info().rss > MOST_MEMORY:
                    raise BadRow(f"needs over {sized(MOST_MEMORY)} of memory to read, which is the limit. Divide it")
                if sum(child.cpu_times()[:2]) - began > MOST_SECONDS:
                    raise BadRow(f"takes over {MOST_SECONDS} seconds to read, which is the limit. Divide it")
            result = answer.result()
        except BaseException as error:
            with suppress(psutil.NoSuchProcess):
                child.kill()
            child.wait()
            if isinstance(error, EOFError | OSError | pickle.UnpicklingError | psutil.Error):
                raise BadRow(
                    "is damaged or far too large: it crashed its reader. Save it again, or divide it"
                ) from None
            raise
    if isinstance(result, Exception):
        raise result
    return result


def _unpacked_size(content: bytes) -> int:
    with suppress(zipfile.BadZipFile, NotImplementedError, ValueError), zipfile.ZipFile(io.BytesIO(content)) as archive:
        return sum(entry.file_size for entry in archive.infolist())
    return 0


@cache
def _child() -> psutil.Popen:
    """Start the child, which serves all files and ends with this process.

    `multiprocessing` is not used, because its child would run the user's main script again.
    """
    return psutil.Popen(
        [sys.executable, "-P", "-m", __name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def _ask(child: psutil.Popen, request: tuple[Any, ...]) -> Any:
    pickle.dump(request, child.stdin)
    child.stdin.flush()
    return pickle.load(child.stdout)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the answers
    with suppress(EOFError):
        while True:
            pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


def _answer(converter: str, *arguments: Any) -> Any:
    module, _, function = converter.partition(":")
    try:
        return getattr(import_module(f"{__package__}.{module}"), function)(*arguments)
    except ImportError as error:
        return Refused(
            f"PDF, Word, HTML and workbook files need the package {error.name}. Run: pip install 'longspan[docs]'"
        )
    except BadRow as error:
        return error
    except Exception as error:  # each library has its own errors
        return BadRow(f"is damaged, or is not in the format that its name says ({first_line(error)}). Save it again")


if __name__ == "__main__":
    _serve()
