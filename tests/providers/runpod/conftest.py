import pytest

from gpufleet.providers.runpod import logs


@pytest.fixture
def provider(runpod, folders):
    return runpod.provider(folders)


@pytest.fixture(autouse=True)
def quick_reconnects(monkeypatch):
    monkeypatch.setattr(logs, "RECONNECT_SECONDS", 0.001)
