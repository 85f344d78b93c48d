"""A secret whose value is also a name: ids stay the same, and every output masks it."""

import pytest

from gpufleet.model import Job, Replica, job_id
from gpufleet.secret import MASK, Secret
from tests.support.command import gpufleet
from tests.support.dashboard import Scripted, dashboard, fleet_of
from tests.support.rows import job, node, problem


def test_records_keep_what_actions_need():
    name = "x7k2-9fq3zz1"
    before = job_id("prod", name)
    Secret(name)
    host = node(name)
    replica = Replica(name=name, node=host.id)
    one = Job(provider="prod", key=name, name=name, namespace=name, kind="Job", status="running", reason=name)
    assert (one.id, one.name, one.namespace, problem(one).subject) == (before, name, name, before)
    assert (replica.name, replica.node) == (name, f"prod/node/{name}")
    assert one.reason == MASK


@pytest.mark.parametrize("by", ["name", "masked id"])
@pytest.mark.slow
def test_a_job_named_as_its_secret_is_torn_down_by_a_later_command(home, monkeypatch, by):
    name = "q8w3-7zt5kk2"
    monkeypatch.setenv("TOKEN", name)
    launch = ("launch", "--name", name, "--gpus", "1", "--secret", "TOKEN", "--lease", "1h", "--yes")
    launched = gpufleet("--demo", *launch, "--format", "json", "--", "sleep", "600")
    assert name not in launched.out + launched.err
    assert MASK in launched.json["id"]

    def listed():
        jobs = gpufleet("--demo", "--view", "jobs", "--format", "json").json["jobs"]
        return [it for it in jobs if it["name"] == name and it["status"] != "terminating"]

    (row,) = listed()
    assert row["lease_expires_at"]
    gpufleet("--demo", "down", name if by == "name" else launched.json["id"], "--yes")
    assert not listed()


@pytest.mark.slow
async def test_the_screen_masks_a_name_that_became_a_secret_later(folders):
    name = "m4n8-2xc6vv9" + "r5" * 40  # long enough to be cut
    host = node(name, used=1, holder=name)
    provider = Scripted([host], [job(name, [host], actions=frozenset({"terminate"}))])
    async with dashboard(fleet_of(provider, folders), view="nodes") as user:
        await user.sees(name[:8])
        Secret(name)
        for keys in ("1", "2", "d", "3", "4", "enter", "4 d", "4 c", "x"):
            await user.press(*keys.split())
            await user.sees(MASK)
            assert name[:8] not in user.text, keys
