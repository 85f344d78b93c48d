import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.daemons import free_ports
from tests.support.places import PLACES


@pytest.mark.daemon
@pytest.mark.parametrize(
    "where", [*(it for it in PLACES if it != "in_container"), "in_pod", "on_slurm", "on_aws", "on_vast"]
)
def test_one_script_does_a_days_work(where, request, tmp_path):
    command = ["sh", Path(__file__).with_name("workday.sh"), *map(str, free_ports(2))]
    flags = request.getfixturevalue(where)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [*command, *flags],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]
