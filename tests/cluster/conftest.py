"""gpufleet as a whole, on the real cluster."""

import pytest

from tests.lab.cluster import MEMBER_NAMESPACE
from tests.support.command import write_config


@pytest.fixture
def use_cluster(cluster, home):
    """Writes a config whose one provider is `lab`, by default as the administrator."""

    def configure(**settings):
        write_config(home, {"lab": {"type": "kubernetes", "kubeconfig": cluster.kubeconfig, **settings}})

    return configure


@pytest.fixture
def member(cluster, monkeypatch):
    """No config file, and the kubeconfig of a user who has only a namespace."""
    monkeypatch.setenv("KUBECONFIG", str(cluster.member_kubeconfig))
    yield
    cluster.api.delete(f"/apis/batch/v1/namespaces/{MEMBER_NAMESPACE}/jobs")
    cluster.remove_pods(f"/api/v1/namespaces/{MEMBER_NAMESPACE}/pods")
