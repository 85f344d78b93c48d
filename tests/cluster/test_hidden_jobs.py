"""Jobs without GPUs have no records until something needs them."""

import pytest

from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.fleet.store.entries import Teardown
from tests.support.dashboard import dashboard
from tests.support.listing import create_pod
from tests.support.manifests import pod_spec
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def web(cluster, namespace, use_cluster):
    use_cluster(namespace=namespace)
    create_pod(cluster, namespace, "web-server", pod_spec(None, nodeSelector={"no": "node"}))


def lean_fleet():
    fleet = open_fleet(Options())
    fleet.omit_hidden_jobs()
    return fleet


def names_in(snapshot):
    return [job.name for job in snapshot.jobs]


async def test_the_key_that_shows_all_rows_has_them_listed(run):
    wait_for(lambda: "web-server" in run("ls", "--all").out, "the pod")
    async with dashboard(lean_fleet(), view="jobs") as user:
        assert "web-server" not in names_in(user.app.navigator.context.snapshot)
        await user.press("a")
        await user.sees("web-server")


def test_a_teardown_that_another_copy_left_open_is_not_taken_for_done(namespace):
    with lean_fleet() as lean, open_fleet(Options()) as other:
        lean.start(lambda: None, lambda: False)
        job = wait_for(lambda: other.collect(60).find(f"lab/job/{namespace}/pod/web-server"), "the pod")
        wait_for(lambda: lean.snapshot().provider("lab").status == "ok", "the first listing")
        assert "web-server" not in names_in(lean.snapshot())
        scope = other._collector.scopes()["lab"]
        order = {"account": scope.account, "namespace": scope.namespace, "target": job.id, "key": job.key}
        other.store.journal.put(
            Teardown(id="1", provider="lab", name=job.name, at=other.clock(), rented=False, **order)
        )
        wait_for(lambda: "web-server" in names_in(lean.snapshot()), "all jobs")
        assert [it.name for it in lean.store.journal.reload().teardowns] == ["web-server"]
