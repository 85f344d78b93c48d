"""The quick half of `python -m benchmarks.installs`, which also needs a package index."""

import subprocess
import sys
import zipfile

import pytest

from tests.support.command import gpufleet
from tests.support.requirements import REPOSITORY

pytestmark = pytest.mark.slow


def test_the_wheel_has_every_file_and_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, REPOSITORY]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(unpacked := tmp_path / "unpacked")
        shipped = set(wheel.namelist())
    files = (
        path for path in (REPOSITORY / "gpufleet").rglob("[!.]*") if path.is_file() and path.suffix != ".pyc"
    )
    assert {str(path.relative_to(REPOSITORY)) for path in files} <= shipped

    # `python -m` looks in the current folder first.
    assert gpufleet("--demo", "--once", "--format", "json", cwd=unpacked).json["totals"]["gpus"] > 100
