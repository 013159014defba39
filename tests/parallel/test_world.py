"""What a rank arranges for NCCL, as far as that can be seen without a GPU."""

import os
from unittest import mock

import torch

from longspan.parallel.activity import Activity
from longspan.parallel.machines import read_seat
from longspan.parallel.world import join
from tests.ranks import on_ranks


def teardown_settings():
    os.environ[name := "TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # as torchrun leaves it
    with join(read_seat(), 60):
        inside = os.environ[name]
    return inside, os.environ[name]


def test_nccl_leaves_failures_to_the_watchdog_for_the_length_of_the_job():
    assert on_ranks(2, teardown_settings) == [("0", "1")] * 2


def test_a_gpus_collectives_are_timed_only_for_a_caller_who_collects_the_times():
    activity = Activity()
    activity.gpu = torch.device("cuda", 0)
    with mock.patch("torch.cuda.current_stream") as stream, mock.patch("torch.cuda.Event"):
        stream().record_event.return_value.elapsed_time.return_value = 250
        with activity.collective():
            pass
        assert not stream().record_event.called
        activity.take_waited()
        with activity.collective():
            pass
        assert activity.take_waited() == 0.25
