"""After each fault the screen says what is stale, recovers by itself, and equals a fresh listing."""

from contextlib import asynccontextmanager
from functools import partial

import pytest

from gpufleet.fleet.collect import polling
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.providers.kubernetes.api import exec_plugin, reflector
from tests.lab.logins import issue, plugin_runs, plugin_user
from tests.support.command import write_config
from tests.support.dashboard import dashboard
from tests.support.manifests import GPU, H100, pod_spec
from tests.support.sources import JumpingClock

POD_LISTING = r"/pods\?(?!.*watch=true)"


class Outage:
    """The dashboard looks at one node through the proxy, logged in by a plugin."""

    def __init__(self, cluster, proxy, namespace, folder):
        self.cluster, self.proxy, self.namespace, self.folder = cluster, proxy, namespace, folder
        self.clock = JumpingClock()
        self.user = None

    def start_job(self, name):
        body = {"metadata": {"name": name}, "spec": pod_spec(2) | {"nodeName": self.namespace}}
        self.cluster.api.create(f"/api/v1/namespaces/{self.namespace}/pods", body)

    def change_the_cluster(self):
        self.cluster.api.delete(f"/api/v1/namespaces/{self.namespace}/pods/before")
        self.start_job("meanwhile")

    async def is_admitted(self, cause):
        await self.user.until(lambda: "◐ prod" in self.user.text and cause in self.user.text)
        assert "◐ stale" in next(line for line in self.user.lines if "before" in line[:20])

    async def is_over(self):
        await self.user.until(lambda: "meanwhile" in self.user.text and "● prod" in self.user.text)
        await self.user.until(self._equals_a_fresh_listing)
        assert "before" not in self.user.text
        assert "stale" not in self.user.text

    def _equals_a_fresh_listing(self):
        with open_fleet(Options()) as fleet:
            return self._rows(fleet.collect(90)) == self._rows(self.user.app.navigator.context.snapshot)

    def _rows(self, snapshot):
        jobs = {(job.name, job.status, job.gpus) for job in snapshot.jobs if job.namespace == self.namespace}
        return jobs, [node.cards for node in snapshot.nodes if node.name == self.namespace]


@pytest.fixture
def outage(cluster, faulty_proxy, namespace, add_node, home, tmp_path, monkeypatch):
    quick = partial(reflector.Intervals, watch=1, grace=2, poll=0.1, rewatch=0.05)
    monkeypatch.setattr(reflector, "Intervals", quick)
    monkeypatch.setattr(polling, "LONGEST_BACKOFF_SECONDS", 0.2)
    faulty_proxy.valid_tokens = {"first-token"}
    issue(tmp_path, token="first-token")
    kubeconfig = cluster.write_kubeconfig(
        tmp_path / "config",
        user=plugin_user(tmp_path, "if [ -e hang ]; then sleep 600; fi; cat credential"),
        cluster={"server": faulty_proxy.server},
    )
    write_config(home, {"prod": {"type": "kubernetes", "kubeconfig": kubeconfig}})
    add_node(namespace, {GPU: "8"}, H100)
    made = Outage(cluster, faulty_proxy, namespace, tmp_path)
    made.start_job("before")
    return made


@pytest.fixture
def watching(outage):
    """Textual's pilot must be entered and left in the test's own task."""

    @asynccontextmanager
    async def opened():
        fleet = open_fleet(Options(), outage.clock)
        async with dashboard(fleet, (200, 30), view="jobs", filter_text=f"ns:{outage.namespace}") as user:
            await user.until(lambda: "before" in user.text and "● prod" in user.text)
            outage.user = user
            yield

    return opened()


async def test_the_api_server_restarts(outage, watching, cluster):
    async with watching:
        cluster.stop_apiserver()
        try:
            await outage.is_admitted("Check the network")
        finally:
            cluster.start_apiserver()
        outage.change_the_cluster()
        await outage.is_over()


async def test_the_watch_expires(outage, watching, faulty_proxy):
    async with watching:
        faulty_proxy.expire_next_watch("/pods")
        await outage.user.until(lambda: faulty_proxy.count(POD_LISTING) > 1)
        outage.change_the_cluster()
        await outage.is_over()


async def test_the_connection_goes_silent(outage, watching, faulty_proxy):
    async with watching:
        faulty_proxy.go_silent()
        await outage.is_admitted("127.0.0.1")
        outage.change_the_cluster()
        faulty_proxy.recover()
        await outage.is_over()


async def test_the_laptop_wakes_after_an_hour(outage, watching, faulty_proxy):
    async with watching:
        faulty_proxy.answer(".", 503, times=float("inf"))
        outage.clock.jump(hours=1)
        await outage.is_admitted("m old")
        outage.change_the_cluster()
        faulty_proxy.recover()
        await outage.is_over()


async def test_the_credentials_expire(outage, watching, faulty_proxy, tmp_path):
    async with watching:
        faulty_proxy.valid_tokens = {"second-token"}
        await outage.is_admitted("Log in")
        outage.change_the_cluster()
        issue(tmp_path, token="second-token")
        await outage.is_over()


async def test_the_login_plugin_hangs(outage, watching, faulty_proxy, tmp_path, monkeypatch):
    async with watching:
        with monkeypatch.context() as patch:
            patch.setattr(exec_plugin, "PLUGIN_SECONDS", 0.2)
            (tmp_path / "hang").touch()
            faulty_proxy.valid_tokens = {"second-token"}
            await outage.is_admitted("plugin")
            runs = plugin_runs(tmp_path)
            await outage.user.until(lambda: plugin_runs(tmp_path) > runs)
            outage.change_the_cluster()
            issue(tmp_path, token="second-token")
            (tmp_path / "hang").unlink()
        await outage.is_over()


async def test_replies_are_cut_short(outage, watching, faulty_proxy):
    async with watching:
        faulty_proxy.cut(POD_LISTING, after_bytes=700, times=float("inf"))
        faulty_proxy.expire_next_watch("/pods")
        await outage.is_admitted("Lost the connection")
        outage.change_the_cluster()
        faulty_proxy.recover()
        await outage.is_over()


async def test_replies_are_endless(outage, watching, faulty_proxy, monkeypatch):
    monkeypatch.setattr(reflector, "MAX_UNDECODED_BYTES", 2 << 20)
    async with watching:
        faulty_proxy.answer_endlessly(POD_LISTING, b'{"items":[{"a":"', b"x" * 65536, times=float("inf"))
        faulty_proxy.expire_next_watch("/pods")
        await outage.is_admitted("has not ended")
        outage.change_the_cluster()
        faulty_proxy.recover()
        await outage.is_over()
