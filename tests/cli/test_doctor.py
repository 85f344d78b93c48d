import pytest

from gpufleet.errors import ProviderError
from tests.support.command import write_config
from tests.support.plugins import inventory
from tests.support.rows import node

UNREACHABLE = ProviderError("It cannot be reached", "Check the VPN.")


def test_it_says_what_each_provider_found_and_how_to_fix_what_fails(run, canned):
    canned(prod=inventory(node("a")))
    assert "Found 1 node, 8 GPUs and 0 jobs\n  ok    Supports: list, prices" in run("doctor").out
    canned(cloud=UNREACHABLE)
    assert (
        "cloud (canned)\n  FAIL  It cannot be reached\n        Fix: Check the VPN."
        in run("doctor", expect=3).out
    )
    run("doctor", "--provider", "cloud", expect=1)


def test_it_says_how_to_price_gpus_that_have_no_rate(run, canned):
    canned(prod=inventory(node("a")))
    assert "Spend leaves out H100-SXM, with no entry in `rates`" in run("doctor").out
    canned(prod=inventory(node("a", cost_per_hour=16.0)))
    assert "rates" not in run("doctor").out


def test_a_partial_provider_is_a_warning(run, canned):
    canned(prod=inventory(partial="Pods are hidden."))
    assert "warn  Pods are hidden." in run("doctor", expect=3).out


def test_with_no_provider_it_says_where_it_looked(run, undiscovered):
    assert "~/.kube/config" in run("doctor", expect=1).err


@pytest.mark.parametrize(
    ("section", "code", "named"),
    [
        ({"theme": "ligth"}, 2, "light"),
        ({"keys": {"teardwn": "k"}}, 2, "teardown"),
        ({"policy": {"hooks": ["projects"]}}, 1, "`projects` is not installed"),
    ],
)
def test_it_checks_what_only_the_dashboard_or_a_launch_would_read(run, home, canned, section, code, named):
    canned(prod=inventory())
    write_config(home, {"prod": {"type": "canned"}}, **section)
    ran = run("doctor", expect=code)
    assert named in ran.out + ran.err
