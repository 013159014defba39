"""A real server in a folder of its own, and ways to wait for its runs."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from longspan.ui.runs import Runs

PATIENCE = 240  # seconds, for a machine under load
HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)> ${alert(3)} {{7}} $(touch made); rm canary"


class Server:
    def __init__(self, folder):
        self.folder, self.port, self.runs = folder, 0, Runs(folder / "ui/runs")
        self.start()

    def start(self):
        """The second time, on the same port."""
        command = [sys.executable, "-m", "longspan", "web-ui", "--server_port", str(self.port), "--ui_dir", "ui"]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, start_new_session=True)
        self.url, self.port = re.search(
            r"(http://127\.0\.0\.1:(\d+))", self.process.stdout.readline().decode()
        ).groups()

    def end(self):
        self.process.terminate()
        self.process.communicate(timeout=PATIENCE)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.05)
    return result


def process_of(run):
    return psutil.Process(json.loads((run.folder / "run.json").read_text())["pid"])


def have_ended(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


def end_runs(runs):
    for run in runs.all():
        if run.is_alive():
            for process in [*process_of(run).children(recursive=True), process_of(run)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
