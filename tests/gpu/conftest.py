import pytest
import torch

import hvdrl
from tests.gpu import stand_in
from tests.support.ranks import RESULTS


@pytest.fixture
def device(monkeypatch):
    """This rank's GPU, or else the CPU in a GPU's role."""
    if not RESULTS:
        return None  # The test's body runs on the ranks only.
    if not torch.cuda.is_available():
        stand_in.install(monkeypatch)
    return hvdrl.device()


@pytest.fixture
def transport(request, monkeypatch):
    """Each job chooses its route anew, so one launch serves all transports."""
    monkeypatch.setenv("HVDRL_TRANSPORT", request.param)
    return request.param
