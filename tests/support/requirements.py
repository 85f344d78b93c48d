import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


def missing(what):
    """Skip a test that needs a program which cannot be had here. In CI, nothing may be missing."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"CI needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def third_party(relative_path):
    """Vendors' schemas and samples are not ours to ship. Their tests run where they are present."""
    path = REPOSITORY.parent / "shared" / relative_path
    if not path.exists():
        pytest.skip(f"third-party data is not present: {relative_path}")
    return path
