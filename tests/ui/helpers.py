"""A real server in a folder of its own, and ways to wait for its runs."""

import fcntl
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import psutil

import longspan
from longspan.options.objectives import command_for
from longspan.ui.jobs.folders import new_folder
from longspan.ui.jobs.runs import Run, Runs

PATIENCE = 180  # seconds, for a machine under load
HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)> ${alert(3)} {{7}} $(touch made); rm canary"

# Python runs this as each of the server's processes starts. It hides the simulated GPU's file of the same name, so it
# runs that file too. There, SIGUSR1 makes a process write how much GPU memory it holds.
_GATE = """import os, pathlib, runpy, signal, time
while os.path.exists(os.path.join(os.path.dirname(__file__), "hold")):
    time.sleep(0.05)
if "SIMULATED_GPU_LIBRARY" in os.environ:
    runpy.run_module("tests.simulated_gpu.startup.sitecustomize")
    import torch
    own = pathlib.Path(__file__).with_name(str(os.getpid()))
    signal.signal(signal.SIGUSR1, lambda *_: own.write_text(str(torch.cuda.memory_allocated())))
"""


class Server:
    def __init__(self, folder, *flags, **variables):
        self.variables = {"HF_HUB_OFFLINE": "1"} | variables
        self.folder, self.flags, self.port, self.runs = folder, flags, "0", Runs(folder / "ui/runs")
        (folder / "canary").touch()
        (folder / "gate").mkdir()
        (folder / "gate/sitecustomize.py").write_text(_GATE)
        self.start()

    def start(self):
        """Start the server. A restart uses the same port."""
        path = os.pathsep.join(filter(None, [str(self.folder / "gate"), os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [sys.executable, "-m", "longspan", "web-ui", "--server_port", self.port, "--ui_dir", "ui", *self.flags],
            cwd=self.folder,
            env=os.environ | self.variables | {"PYTHONPATH": path},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        printed = re.search(r"(http://127\.0\.0\.1:(\d+))\S*", self.process.stdout.readline())
        self.address, self.url, self.port = printed[0], printed[1], printed[2]

    def close(self):
        self.process.terminate()
        self.process.communicate(timeout=PATIENCE)
        end_runs(self.runs)

    @contextmanager
    def holding(self):
        """Hold every process that the server starts during the block, so that a test need not race it."""
        (self.folder / "gate/hold").touch()
        try:
            yield
        finally:
            (self.folder / "gate/hold").unlink()

    def jobs(self, word=""):
        """The server's live child processes whose command line contains the word."""
        found = []
        for process in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                found += [process] if process.cmdline() and word in " ".join(process.cmdline()) else []
        return found

    def no_shell_has_run(self):
        """Whether HOSTILE has had no effect."""
        return (self.folder / "canary").exists() and not (self.folder / "made").exists()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.05)
    return result


def recorded_run(runs, options, pid=0):
    """Create a run's folder as the page would, without starting a process."""
    folder = new_folder(runs.folder)
    record = {"options": options, "directory": str(folder), "started": "2001-02-03 04:05:06", "log_start": 0}
    (folder / "run.json").write_text(json.dumps(record | {"pid": pid}, default=str))
    for name in ("log.txt", "events.jsonl"):
        (folder / name).touch()
    return Run(folder)


def finished_run(runs, options):
    """Create a run by training in this process, which is quicker because torch is already imported."""
    run = recorded_run(runs, options | {"dataset": [options["dataset"]], "report_to": ["none"]})
    getattr(longspan, command_for(options))(**options, events_file=run.folder / "events.jsonl")
    (run.folder / "status").write_text("0")
    return run


def stopped_run(runs, options):
    run = finished_run(runs, options)
    (run.folder / "status").write_text("130")
    return run


def idle_run(runs, options, events):
    """A run that looks alive, because a dummy process holds its lock."""
    run = recorded_run(runs, options)
    with (run.folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(["sleep", "3600"], pass_fds=[lock.fileno()])
    threading.Thread(target=process.wait, daemon=True).start()
    record = json.loads((run.folder / "run.json").read_text())
    (run.folder / "run.json").write_text(json.dumps(record | {"pid": process.pid}))
    (run.folder / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    return run


def damage(checkpoint):
    with (checkpoint / "adapter_model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"lost")


def processes_of(run):
    """The run's main process, followed by its ranks."""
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
