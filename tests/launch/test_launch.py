"""The launcher with real ranks: where they listen, and that a job ends whatever happens to one of its processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

import longspan
from longspan import Failed, Refused
from longspan.launch.machines import Machines, RankInfo, read_rank_info
from longspan.launch.rendezvous import rendezvous
from longspan.parallel.grid import choose_grid
from tests.helpers import flags, read_log
from tests.ranks import free_port, has_gpus

LAUNCHER = """
import sys
from longspan.utils.errors import explain
from longspan.launch import launcher, rendezvous, status_store
from longspan.launch.machines import read_machines
job = {"folder": sys.argv[1], "timeout": int(sys.argv[2]), "heeds": sys.argv[3] == "True"}
launcher.GRACE = 1  # these ranks have nothing to save
rendezvous.StatusStore = lambda store, _: status_store.StatusStore(store, job["timeout"])
try:
    print(launcher.launch("tests.parallel.job", job, read_machines(2), 600, print))
except BaseException as error:
    explain(error)
    sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
"""
# Give torchrun a TCPStore on loopback to reuse. The one it would create listens on every interface.
TORCHRUN = """
import socket, sys, torch.distributed.run
server = socket.create_server(("127.0.0.1", 0))
host, port = server.getsockname()
store = torch.distributed.TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=server.detach())
torch.distributed.run.main(["--master-addr", host, "--master-port", str(port), *sys.argv[1:]])
"""
LONGEST = 60  # seconds; a job that takes longer counts as hanging


@pytest.fixture(autouse=True)
def on_gpus_if_there_are_two(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if not has_gpus(2):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def wait_for(condition, seconds=3 * LONGEST):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def commands(*each):
    """Start a Python process for each (arguments, variables). Afterwards, kill them and their children."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    processes = [psutil.Popen([sys.executable, *words], env=os.environ | added, **pipes) for words, added in each]
    try:
        yield processes
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                for doomed in [*process.children(recursive=True), process]:
                    doomed.kill()


def two_machines():
    shared = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    gpus = [{"CUDA_VISIBLE_DEVICES": str(node)} if has_gpus(2) else {} for node in (0, 1)]
    return [shared | {"NODE_RANK": str(node)} | gpus[node] for node in (0, 1)]


@contextmanager
def job(folder, timeout=LONGEST, heeds=True, machines=({},)):
    """Yield the launchers and their two ranks once the ranks are working. No rank may outlive the block.

    `timeout` applies to a stall or a silent TCPStore. Start-up may take as long as the machine needs.
    """
    words = ["-uc", LAUNCHER, str(folder), str(timeout), str(heeds)]
    with commands(*((words, variables) for variables in machines)) as launchers:
        wait_for(lambda: len(list(folder.glob("rank-*"))) == 2 or any(x.poll() is not None for x in launchers))
        assert all(launcher.poll() is None for launcher in launchers), launchers[0].communicate()
        ranks = [psutil.Process(int((folder / f"rank-{rank}").read_text().split()[0])) for rank in (0, 1)]
        try:
            yield *launchers, ranks
            assert all(map(is_gone, ranks))
        finally:
            for rank in ranks:
                with suppress(psutil.NoSuchProcess):
                    rank.kill()


def ending(launcher):
    output, errors = launcher.communicate(timeout=LONGEST)
    return launcher.returncode, output, errors


@pytest.mark.ranks
def test_ranks_share_the_cores_listen_on_loopback_and_stop_in_order(tmp_path):
    with job(tmp_path) as (launcher, ranks):
        sockets = [x for process in (launcher, *ranks) for x in process.net_connections() if x.status == "LISTEN"]
        assert {x.laddr.ip for x in sockets} == {"127.0.0.1"}
        assert int((tmp_path / "rank-1").read_text().split()[1]) <= max(1, os.cpu_count() // 2)
        launcher.send_signal(signal.SIGTSTP)
        wait_for(lambda: all(x.status() == psutil.STATUS_STOPPED for x in (launcher, *ranks)))
        launcher.resume()
        launcher.send_signal(signal.SIGINT)
        status, output, errors = ending(launcher)
    assert (status, errors) == (0, "")
    assert output.startswith("Stopping after this step")
    assert output.endswith("stopped in order\n")


@pytest.mark.faults
def test_a_second_ctrl_c_ends_the_job_at_once(tmp_path):
    with job(tmp_path, heeds=False) as (launcher, _):
        launcher.send_signal(signal.SIGINT)
        assert launcher.stdout.readline().startswith("Stopping")
        launcher.send_signal(signal.SIGINT)
        assert ending(launcher)[::2] == (130, "longspan: interrupted.\n")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(
            lambda ranks, folder: (folder / "raise-1").touch(),
            "Rank 1 failed:\nTraceback",
            marks=pytest.mark.exhaustive,
        ),
        (lambda ranks, folder: ranks[1].kill(), "Rank 1 was killed by signal 9"),
        pytest.param(
            lambda ranks, folder: ranks[0].suspend(),
            "Rank 0 has not answered for 3 seconds",
            marks=pytest.mark.exhaustive,
        ),
        (lambda ranks, folder: (folder / "deadlock").touch(), "All ranks have waited for each other"),
    ],
    ids=["raises", "is killed", "is frozen", "deadlock"],
)
@pytest.mark.faults
def test_a_rank_that_fails_ends_the_job_with_its_error_alone(tmp_path, fault, message):
    with job(tmp_path, timeout=3) as (launcher, ranks):
        fault(ranks, tmp_path)
        status, _, errors = ending(launcher)
    assert status == 1
    assert errors.startswith(f"longspan: {message}")
    assert errors.count("Traceback") == ("Traceback" in message)


@pytest.mark.faults
def test_ranks_end_when_their_launcher_is_killed(tmp_path):
    with job(tmp_path) as (launcher, ranks):
        launcher.kill()
        wait_for(lambda: all(map(is_gone, ranks)), LONGEST)


@pytest.mark.faults
def test_a_failure_on_one_machine_is_shown_on_both(tmp_path):
    with job(tmp_path, machines=two_machines()) as (*launchers, _):
        (tmp_path / "raise-0").touch()
        for status, _, errors in map(ending, launchers):
            assert status == 1
            assert errors.startswith("longspan: Rank 0 failed")
            assert errors.endswith("ZeroDivisionError: planted\n")


@pytest.mark.faults
@pytest.mark.exhaustive
def test_a_machine_ends_when_the_first_one_stops_answering(tmp_path):
    with job(tmp_path, timeout=3, machines=two_machines()) as (first, second, ranks):
        for process in (first, ranks[0]):
            process.suspend()
        status, _, errors = ending(second)
        ranks[0].kill()
        wait_for(lambda: is_gone(ranks[0]))
    assert status == 1
    assert errors.startswith("longspan: Lost contact with the launcher on machine 0")


def curve(folder):
    return [line[name] for line in read_log(folder) for name in ("loss", "grad_norm")]


@pytest.fixture
def alone(options, tmp_path):
    options["lora_dropout"] = 0
    return curve(longspan.sft(**options | {"output_dir": tmp_path / "alone", "engine": "stock"}).output_dir)


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_one_flag_starts_the_ranks_and_resuming_starts_them_again(options, alone, capfd):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    capfd.readouterr()
    result = longspan.sft(**options, ulysses_seq_parallel=True, ulysses_world_size=2)
    shown, errors = capfd.readouterr()
    assert curve(result.output_dir) == pytest.approx(alone, rel=1e-4)
    for part in ("2 = data 1 x sequence 2", "2-way ulysses (auto", "step 4/4", "Done."):
        assert shown.count(part) == 1
    assert (shown.split()[0], errors) == ("model", "")
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    longer = longspan.sft(resume_from_checkpoint=result.checkpoint, max_steps=5)
    assert "comm_share" in read_log(longer.output_dir)[4]


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_two_launchers_as_two_machines_train_one_job(options, alone):
    words = ["-m", "longspan", *flags(options | {"sequence_parallel_size": 2})]
    with commands(*((words, variables) for variables in two_machines())) as launchers:
        first, second = (launcher.communicate(timeout=3 * LONGEST) for launcher in launchers)
        assert [launcher.returncode for launcher in launchers] == [0, 0], (first, second)
    assert curve(options["output_dir"]) == pytest.approx(alone, rel=1e-4)
    assert "2-way gather" in first[0]
    assert "step" not in second[0]


@pytest.mark.ranks
def test_under_torchrun(options, alone):
    words = ["-c", TORCHRUN, "--nproc-per-node", "2", "-m", "longspan", *flags(options)]
    with commands(([*words, "--gradient_accumulation_steps", "1"], {})) as (torchrun,):
        output, errors = torchrun.communicate(timeout=3 * LONGEST)
        assert torchrun.returncode == 0, errors
    assert curve(options["output_dir"]) == pytest.approx(alone, rel=1e-4)
    assert output.count("2 = data 2 x sequence 1") == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"NPROC_PER_NODE": "3"}, r"2 does not divide the job's 3 ranks.*\(1, 3\)"),
        ({"NPROC_PER_NODE": "many"}, "NPROC_PER_NODE cannot be 'many'"),
        ({"NNODES": "2", "NODE_RANK": "0"}, "MASTER_ADDR is not set"),
        ({"NNODES": "2", "NODE_RANK": "2"}, "Number the machines"),
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"WORLD_SIZE": "3", "RANK": "0", "NPROC_PER_NODE": "2"}, "a job of its own"),
    ],
    ids=str,
)
def test_a_bad_environment_is_refused(options, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Refused, match=message):
        longspan.sft(**options, sequence_parallel_size=2)


def test_more_ranks_than_gpus_is_refused_with_both_numbers(options, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with pytest.raises(Refused, match=r"8 ranks.*PyTorch sees 3"):
        longspan.sft(**options, sequence_parallel_size=8)


def test_a_cluster_may_count_machines_in_world_size(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    assert read_rank_info() == RankInfo(1, 2, 0, 1)
    monkeypatch.setenv("NPROC_PER_NODE", "8")
    assert read_rank_info() is None


def test_auto_keeps_ulysses_on_one_machine(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert [choose_grid("auto", *each).grid for each in ((16, 32), (16, 28), (4, 32))] == [(8, 2), (4, 4), (4, 1)]


def meet(machines, timeout=LONGEST):
    with rendezvous(machines, timeout, lambda _: None):
        pass


@pytest.mark.parametrize(
    ("launchers", "message"),
    [
        ([(2, 0, 1), (2, 1, 2)], "differ in NNODES"),
        ([(3, 0, 1), (3, 1, 1), (3, 1, 1)], "have NODE_RANK 1"),
    ],
)
def test_machines_that_disagree_are_all_refused(launchers, message):
    port = free_port()
    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(meet, Machines(*each, "127.0.0.1", port)) for each in launchers]:
            with pytest.raises(Refused, match=message):
                future.result()


@pytest.mark.faults
def test_a_machine_that_does_not_come_and_a_port_that_is_taken():
    for node in (0, 1):
        with pytest.raises(Failed, match="Not all 2 machines"):
            meet(Machines(2, node, 1, "127.0.0.1", free_port()), timeout=1)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Refused, match="another MASTER_PORT"):
        meet(Machines(2, 0, 1, *taken.getsockname()))
