"""Checks longspan on this machine's GPU. Exits with status 0 only if every part ran whole and passed."""

# Only the standard library is imported here: the machine may lack packages until `wheels/` is unpacked.
import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check import INCOMPLETE, NOT_APPLICABLE, PASSED

CHECKOUT = Path(__file__).parents[2]
PARTS = ("gradients", "commands", "hybrid", "experts", "kernels", "ranks", "overlap", "memory", "speed", "tests")
_MODULES = {"hybrid": ["gradients", "hybrid"], "experts": ["gradients", "experts"], "ranks": ["commands", "ranks"]}
_IN_WHEELS = ("pydantic", "liger_kernel", "fla", "einops", "bitsandbytes")
_VERDICTS = {PASSED: "passed", INCOMPLETE: "incomplete", NOT_APPLICABLE: "does not apply"}
_MOST_SHARE = 0.35  # of the time, for any part but the last, so that one which hangs leaves time for the others


def environment(scratch: Path) -> dict[str, str]:
    paths = [os.environ.get("PYTHONPATH"), str(CHECKOUT / "src"), str(CHECKOUT)]
    if not all(map(find_spec, _IN_WHEELS)):
        for wheel in (CHECKOUT / "wheels").glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch / "packages")
        paths.append(str(scratch / "packages"))
    own = {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "LONGSPAN_CACHE": str(scratch / "cache")}
    return os.environ | own | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def run_part(command: list[str], variables: dict[str, str], seconds: float, say: Callable[[str], None]) -> str:
    """Passes on each line as it is printed, so that a crash or a time-out loses none. Returns the verdict."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            command, cwd=CHECKOUT, env=variables, stdout=subprocess.PIPE, stderr=errors, text=True, errors="replace"
        )
        alarm = threading.Timer(seconds, process.kill)
        alarm.start()
        with process:
            for line in process.stdout or ():
                say(line.rstrip("\n"))
        is_late = alarm.finished.is_set()
        alarm.cancel()
        errors.seek(0)
        if process.returncode not in _VERDICTS and (tail := errors.read()[-4000:].strip()):
            say(f"\n```\n{tail}\n```")
    if is_late:
        return f"incomplete: stopped after {seconds:.0f} s"
    return _VERDICTS.get(process.returncode, "FAILED")


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--lengths", nargs="+", type=int, help="tokens per row, for `speed`")
    parser.add_argument("--peak_tflops", type=float, help="the device's, if the card is not known here")
    parser.add_argument("--minutes", type=float, default=9.5, help="after which the parts that are left do not run")
    parser.add_argument("--report", type=Path, default=Path("output/gpu-check.md"))
    arguments, started, verdicts = parser.parse_args(words), time.monotonic(), {}
    flags = {"speed": ["--lengths", *map(str, arguments.lengths or [])]}
    flags["speed"] += ["--peak_tflops", str(arguments.peak_tflops or 0)]
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with arguments.report.open("w", encoding="utf-8") as report, tempfile.TemporaryDirectory() as scratch:

        def say(text: str) -> None:
            for stream in (report, sys.stdout):
                print(text, file=stream, flush=True)

        def run(part: str) -> str:
            if (left := 60 * arguments.minutes - (time.monotonic() - started)) <= 0:
                return "incomplete: no time was left"
            module, *words = _MODULES.get(part, [part, *flags.get(part, [])])
            seconds = left if part == arguments.parts[-1] else min(left, 60 * arguments.minutes * _MOST_SHARE)
            return run_part([sys.executable, "-m", f"{__package__}.{module}", *words], variables, seconds, say)

        variables = environment(Path(scratch))
        verdicts["machine"] = run("machine")
        for part in arguments.parts:
            say(f"\n## {part.capitalize()}\n")
            verdicts[part] = run(part)
            say(f"\n**{part.capitalize()}: {verdicts[part]}**, at {time.monotonic() - started:.0f} s.")
        say(f"\n## Result\n\n{'; '.join(f'{part} {verdict}' for part, verdict in verdicts.items())}.")
    return int(not set(verdicts.values()) <= {_VERDICTS[PASSED], _VERDICTS[NOT_APPLICABLE]})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
