import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_a_short_soak_neither_doubles_nor_loses_a_machine(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.soak", "--launches", "8"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "No machine was doubled or lost" in done.stdout
