import os
from collections import Counter
from pathlib import Path

import pytest

from gpufleet.sdk.identity import go_by
from gpufleet.storage import Folders

pytest_plugins = [f"tests.fixtures.{path.stem}" for path in Path(__file__).parent.glob("fixtures/[a-z]*.py")]

# Anything that could lead a test to the developer's own clusters, accounts or files.
OUTSIDE_PREFIXES = (
    "AWS_",
    "BOTO",
    "KUBE",
    "VAST",
    "PG",
    "RUNPOD",
    "LAMBDA",
    "FLUIDSTACK",
    "GPUFLEET",
    "SKYPILOT",
    "SLURM",
    "XDG_",
    "SSH_",
    "TEXTUAL",
)
OUTSIDE_NAMES = ("NO_COLOR", "TMUX", "STY")
# These start real servers. `vendor` asks for `hosts` only once it runs.
DAEMON_FIXTURES = {
    "cluster",
    "hosts",
    "moto",
    "postgres",
    "s3",
    "slurm_lab",
    "slurm_lab_with_accounts",
    "tmux",
    "vendor",
}


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty home folder, and an environment with no credentials."""
    for name in list(os.environ):
        if name.startswith(OUTSIDE_PREFIXES) or name in OUTSIDE_NAMES or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("GPUFLEET_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("LANG", "C.UTF-8")
    go_by(None)  # An earlier test's `team.user`.
    return folder


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path / "state", tmp_path / "cache")


def pytest_configure(config):
    config.addinivalue_line("markers", "daemon: starts a real server; set from the test's fixtures")
    config.addinivalue_line("markers", "slow: takes seconds, so `make test-fast` leaves it out")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if DAEMON_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.daemon)
        # One worker runs all that needs the real cluster, so that it is started once.
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("cluster"))


def pytest_terminal_summary(terminalreporter):
    """One line for each thing that is missing, however many tests need it."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")
