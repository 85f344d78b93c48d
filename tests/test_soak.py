import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("hosts")  # It needs all that they do.
@pytest.mark.parametrize(
    "flags", [("--vendors", "runpod", "lambda", "fluidstack"), ("--vendors", "aws", "vast"), ("--team",)]
)
def test_a_short_soak_keeps_every_promise(pytestconfig, flags):
    command = [sys.executable, "-m", "benchmarks.soak", "--launches", "8", *flags]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "No machine was doubled, lost or destroyed" in done.stdout
