"""What a rank arranges for NCCL, as far as that can be seen without a GPU."""

import os

import pytest

from longspan.launch.machines import read_rank_info
from longspan.launch.world import join
from tests.ranks import on_ranks


def teardown_settings():
    os.environ[name := "TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # as torchrun leaves it
    with join(read_rank_info(), 60):
        inside = os.environ[name]
    return inside, os.environ[name]


@pytest.mark.ranks
def test_nccl_leaves_failures_to_the_watchdog_for_the_length_of_the_job():
    assert on_ranks(2, teardown_settings) == [("0", "1")] * 2
