"""The test suite's CUDA tests. Each failure and each skip is printed when it happens."""

import os
import sys
from collections import Counter
from contextlib import redirect_stdout

import pytest

from benchmarks.gpu_check import FAILED, INCOMPLETE, PASSED

SELECTION = [
    "-m",
    "cuda and not hub and not simulated",
    "tests/attention",
    "tests/gpu",
    "tests/engine",
    "tests/train",
    "tests/models",
    "tests/objectives",
]


class Tally:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self._report = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)  # which pytest does not capture

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
        if not report.passed:
            print(f"- `{report.nodeid}` {report.outcome}:\n```\n{report.longreprtext[-1500:]}\n```", file=self._report)
        elif report.when == "call" and self.outcomes["passed"] % 50 == 0:
            print(f"- {self.outcomes['passed']} have passed so far.", file=self._report)


def main(selection: list[str]) -> int:
    tally = Tally()
    with redirect_stdout(sys.stderr):
        status = pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *selection], [tally])
    print(f"\n{', '.join(f'{count} {outcome}' for outcome, count in tally.outcomes.items()) or 'No test ran'}.")
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        return FAILED
    return PASSED if tally.outcomes.keys() == {"passed"} else INCOMPLETE


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or SELECTION))
