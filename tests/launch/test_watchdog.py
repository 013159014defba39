"""Which faults the watchdogs report. They measure time by counting checks, so the tests call those without waiting."""

import pytest
import torch.distributed as dist

from longspan.launch.heartbeat import Heartbeat
from longspan.launch.machines import RankInfo
from longspan.launch.status_store import StatusStore
from longspan.launch.watchdog import TICK, Watchdog

TIMEOUT = 10


def first_verdict(*doings):
    """Simulate ranks that each keep doing one of `doings`. Return the simulated seconds and the fault found, if any."""
    store, ranks = dist.HashStore(), []
    for rank, doing in enumerate(doings):
        heartbeat = Heartbeat(TIMEOUT)
        heartbeat.is_unhurried, heartbeat.is_waiting = doing == "saves", doing == "waits"
        watchdog = Watchdog(RankInfo(rank, 2, rank, 2), heartbeat, StatusStore(store, 600), quiet=True)
        watchdog.dismiss()
        ranks.append((doing, heartbeat, watchdog))
    for look in range(int(3 * TIMEOUT / TICK)):
        for doing, heartbeat, watchdog in ranks:
            if doing == "plods" and look * TICK % (TIMEOUT - 1) == 0:
                heartbeat.beat()
            if doing != "is frozen" and (fault := watchdog._find_stall()):
                return look * TICK, fault
    return None


@pytest.mark.parametrize("other", ["saves", "plods"])
def test_waiting_for_a_slow_rank_is_no_stall(other):
    assert first_verdict("waits", other) is None


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("hangs", "Rank 1 has stalled for 10 seconds"),
        ("is frozen", "Rank 1 has not answered for 10 seconds"),
        ("waits", "All ranks have waited for each other for 10 seconds"),
    ],
)
def test_a_stall_is_named_soon_after_the_timeout(other, message):
    seconds, fault = first_verdict("waits", other)
    assert fault.startswith(message)
    assert TIMEOUT < seconds <= TIMEOUT + 5
