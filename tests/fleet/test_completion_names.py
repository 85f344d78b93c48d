"""The names that completion offers, as commands come and go."""

import pytest

from gpufleet.errors import ProviderError
from tests.support.command import write_config
from tests.support.plugins import inventory
from tests.support.rows import job
from tests.support.spending import LAUNCH


def offered(home, action="terminate"):
    lines = (home / ".cache/gpufleet/names").read_text().splitlines()
    return [line.split()[1] for line in lines if line.startswith(f"{action} ")]


def with_job(provider, name):
    return inventory(jobs=[job(name, provider=provider, actions=frozenset({"terminate"}))])


@pytest.mark.slow
def test_a_name_is_offered_from_its_launch_to_its_teardown(pods, run, home):
    run(*LAUNCH)
    assert offered(home, "logs") == offered(home) == ["train"]
    run("down", "train", "--yes")
    assert offered(home) == []


def test_a_provider_keeps_its_names_until_it_is_listed_again_or_no_longer_used(canned, run, home):
    canned(one=with_job("one", "a"), two=with_job("two", "b"))
    run("--once")
    canned(one=with_job("one", "c"))
    run("--once", "--provider", "one")
    assert offered(home) == ["b", "c"]
    canned(two=ProviderError("down"))
    run("--once", expect=3)
    assert offered(home) == ["b", "c"]
    write_config(home, {"one": {"type": "canned"}})
    run("--once")
    assert offered(home) == ["c"]
