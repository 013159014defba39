import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.helpers import DEVICES

settings.register_profile("repeatable", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("repeatable")


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.empty(0, device=request.param).device
