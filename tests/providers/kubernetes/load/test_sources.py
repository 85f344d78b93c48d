"""Load from an exporter pod on the real kubelet, and from a Prometheus on loopback."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError, UsageError
from gpufleet.providers.kubernetes import KubernetesSettings
from gpufleet.providers.kubernetes.load import Measurement, query_prometheus
from tests.lab.cluster import rule
from tests.support.listing import create_pod, listed_job, listed_node, soon, watched
from tests.support.manifests import GPU, Mapped, container, node, pod, pod_spec


def test_an_exporter_pod_shows_load_against_the_right_job(cluster, worker, namespace, open_kubernetes):
    cards = {0: ("", 0), 1: ("second", 15), 2: ("", 0), 3: ("first", 90)}
    metrics = "".join(
        f'DCGM_FI_DEV_GPU_UTIL{{gpu="{gpu}",namespace="{namespace}",pod="{holder}"}} {load}\n'
        for gpu, (holder, load) in cards.items()
    )
    script = (
        'mkdir -p /tmp/www; echo "$METRICS" > /tmp/www/metrics; busybox httpd -f -p 9400 -h /tmp/www & wait'
    )
    ready = {"tcpSocket": {"port": 9400}, "periodSeconds": 1}
    server = container(script=script, env=[{"name": "METRICS", "value": metrics}], readinessProbe=ready)
    spec = pod_spec(containers=[server], nodeName=worker.name)
    create_pod(cluster, namespace, "exporter", spec, labels={"app": "nvidia-dcgm-exporter"})
    for name in ("first", "second"):
        create_pod(cluster, namespace, name, pod_spec(nodeName=worker.name))
    cluster.kubectl("wait", "-n", namespace, "--for=condition=Ready", "pods", "--all", "--timeout=200s")
    provider = open_kubernetes()
    first, second = (listed_job(provider, namespace, name).id for name in ("first", "second"))
    placed = [(), (second,), (), (first,)]

    listed = listed_node(provider, worker.name, lambda node: [card.jobs for card in node.cards] == placed)
    assert [reading.load for reading in provider.readings([listed], soon())] == [0, 15, 0, 90]

    watching = open_kubernetes()
    with closing(watched(watching, Deadline(240))) as inventories:
        views = (
            node for one in inventories if not one.loading for node in one.nodes if node.name == worker.name
        )
        assert [reading.load for reading in watching.readings([next(views)], soon())] == [0, 15, 0, 90]
        assert placed in ([card.jobs for card in view.cards] for view in views)

    no_proxy = open_kubernetes(kubeconfig=cluster.add_user(rules=[rule("list", "nodes pods")]))
    with pytest.raises(ProviderError, match="pods/proxy"):
        list(no_proxy.readings([listed_node(no_proxy, worker.name)], soon()))


@pytest.fixture
def prometheus(request):
    labels = {"Hostname": "n", "pod": "dcgm-x", "namespace": "monitoring", "exported_namespace": "ml"}
    own = getattr(request, "param", {"__name__": "DCGM_FI_DEV_GPU_UTIL", "gpu": "1"})
    metric = {**own, "exported_pod": "a", **labels}
    series = [
        {"metric": metric, "value": [1.5, "77"]},
        {"metric": metric | {"Hostname": "x"}, "value": [1, "5"]},
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            query = parse_qs(url.query)["query"][0]
            # As Google's managed Prometheus, it takes no pattern of names.
            self.send_response(404 if url.path != "/api/v1/query" else 400 if "=~" in query else 200)
            result = series if query == metric["__name__"] else []
            self.end_headers()
            self.wfile.write(json.dumps({"status": "success", "data": {"result": result}}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_prometheus_series_are_tied_to_their_node_and_pod(prometheus):
    nodes = [Mapped(node(resources={GPU: "2"}), pod("a")).node]
    (answer,) = query_prometheus(f"http://{prometheus}/", nodes, soon())
    measurement = Measurement(*answer)
    assert measurement.assignment().cards_of == {("ml", "a"): (1,)}
    assert [(one.index, one.load) for one in measurement.readings(will_be_reassigned=True)] == [(1, 77)]


@pytest.mark.parametrize("prometheus", [{"__name__": "amd_gpu_gfx_activity", "gpu_id": "1"}], indirect=True)
def test_prometheus_is_asked_for_amds_metrics_too(prometheus):
    nodes = [Mapped(node(resources={"amd.com/gpu": "2"}, labels={})).node]
    (answer,) = query_prometheus(f"http://{prometheus}/", nodes, soon())
    assert [(one.index, one.load) for one in Measurement(*answer).readings(will_be_reassigned=True)] == [
        (1, 77)
    ]


def test_a_wrong_prometheus_address_is_reported_without_its_password(prometheus):
    with pytest.raises(ProviderError, match="HTTP 404") as failure:
        query_prometheus(f"http://viewer:dummy-password@{prometheus}/graph", [], soon())
    assert "dummy-password" not in str(failure.value)


@pytest.mark.parametrize(
    "url",
    ["127.0.0.1", "http://[::1", "http://", "http://me:dummy/word@127.0.0.1", "http://me:1#dummy@127.0.0.1"],
)
def test_a_malformed_prometheus_address_is_refused_and_not_repeated(url):
    with pytest.raises(UsageError, match="prometheus_url") as failure:
        KubernetesSettings(prometheus_url=url)
    assert "dummy" not in str(failure.value)


@pytest.mark.parametrize(
    ("scheme", "name", "value", "message"),
    [
        ("https", "SSL_CERT_FILE", "/absent.pem", "SSL_CERT_FILE names /absent.pem"),
        ("http", "ALL_PROXY", "ftp://127.0.0.1", "ALL_PROXY is not a proxy's address"),
    ],
)
def test_a_faulty_environment_is_a_failure_of_prometheus_alone(
    prometheus, monkeypatch, scheme, name, value, message
):
    monkeypatch.setenv(name, value)
    with pytest.raises(ProviderError, match=message):
        query_prometheus(f"{scheme}://{prometheus}", [], soon())
