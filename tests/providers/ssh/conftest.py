import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.lab.nvidia_smi import Driver


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Two cards on `localhost`, whose shared folder is `tmp_path`."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("GPUFLEET_HOST_FOLDER", str(tmp_path))
    driver = Driver(tmp_path, 2)
    yield driver
    driver.recover()


@pytest.fixture
def own_temporary_folder(monkeypatch):
    """Short, since gpufleet keeps sockets there."""
    with TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr("tempfile.tempdir", folder)
        yield Path(folder)
