import pytest

from tests.devices.topology import Topology


@pytest.fixture
def topology(monkeypatch):
    """Three make-believe GPUs, which nvidia-smi lists in the opposite order."""
    return Topology(monkeypatch)
