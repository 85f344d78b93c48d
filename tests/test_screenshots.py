import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support.requirements import REPOSITORY

pytestmark = pytest.mark.slow


def test_a_screenshot_is_the_same_every_time_and_needs_nothing_from_outside(tmp_path):
    def take():
        command = [sys.executable, "-m", "screenshots.take", "overview", "--folder", tmp_path]
        subprocess.run(command, cwd=REPOSITORY, check=True, capture_output=True)
        return (tmp_path / "overview.svg").read_text(encoding="utf-8")

    svg = take()
    assert take() == svg
    assert {"SIMULATED", "scratch-7"} <= set(ElementTree.fromstring(svg).itertext())
    assert re.findall(r"https?://[^\"]+", svg) == ["http://www.w3.org/2000/svg"]
