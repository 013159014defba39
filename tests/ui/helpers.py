"""A real server in a folder of its own, and ways to wait for its runs."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from longspan.ui.jobs.runs import Runs

PATIENCE = 180  # seconds, for a machine under load
HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)> ${alert(3)} {{7}} $(touch made); rm canary"


class Server:
    def __init__(self, folder, *flags):
        self.folder, self.flags, self.port, self.runs = folder, flags, "0", Runs(folder / "ui/runs")
        (folder / "canary").touch()
        self.start()

    def start(self):
        """The second time, on the same port."""
        self.process = subprocess.Popen(
            [sys.executable, "-m", "longspan", "web-ui", "--server_port", self.port, "--ui_dir", "ui", *self.flags],
            cwd=self.folder,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.url, self.port = re.search(r"(http://127\.0\.0\.1:(\d+))", self.process.stdout.readline()).groups()

    def close(self):
        self.process.terminate()
        self.process.communicate(timeout=PATIENCE)
        end_runs(self.runs)

    def no_shell_has_run(self):
        """Whether HOSTILE has had no effect."""
        return (self.folder / "canary").exists() and not (self.folder / "made").exists()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.05)
    return result


def processes_of(run):
    """The command, then its ranks."""
    command = psutil.Process(json.loads((run.folder / "run.json").read_text())["pid"])
    return [command, *command.children(recursive=True)]


def have_ended(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


def end_runs(runs):
    for run in runs.all():
        if run.is_alive():
            with suppress(psutil.NoSuchProcess):
                for process in processes_of(run):
                    process.kill()
        until(lambda run=run: not run.is_alive())
