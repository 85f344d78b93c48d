import os
from pathlib import Path

import pytest

from tests.release.sources import Acme

SITE = Path(__file__).parent / "site"


@pytest.fixture
def acme(home, monkeypatch, undiscovered):
    """Installs the plugin in `site/`, for this process and its children."""
    monkeypatch.syspath_prepend(SITE)
    monkeypatch.setenv("PYTHONPATH", str(SITE), prepend=os.pathsep)
    return Acme(home)
