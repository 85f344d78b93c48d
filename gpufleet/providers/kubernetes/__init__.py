"""Kubernetes clusters, through the user's kubeconfig."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gpufleet.providers.kubernetes.conventions import OWNER_LABEL
from gpufleet.sdk import Plugin, Search, Settings, UsageError

DEFAULT_OWNER_LABELS = (
    OWNER_LABEL,
    "owner",
    "user",
    "skypilot-user",
    "trainy.ai/username",
    "app.kubernetes.io/created-by",
    "team",
)


class KubernetesSettings(Settings, frozen=True, kw_only=True):
    kubeconfig: Path | None = None  # None: $KUBECONFIG, ~/.kube/config, or the pod's own service account
    context: str | None = None  # None: the current one
    namespace: str | None = None  # where jobs are launched; None: the context's
    namespaces: tuple[str, ...] = ()  # more to read, for a user who may not list them all
    rates: Mapping[str, float] = {}  # USD per GPU-hour, by model
    owner_labels: tuple[str, ...] = DEFAULT_OWNER_LABELS  # labels or annotations; the first found wins
    dns_zone: str = "cluster.local"
    prometheus_url: str | None = None  # None: read dcgm-exporter's pods
    pod_config: Mapping[str, Any] = {}  # merged into each launched pod, under the task's own
    enforced_pod_config: Mapping[str, Any] = {}  # merged last, over the task's own
    network: str | None = None  # the overlay for tasks that ask for a fast network
    default_image: str | None = None

    def __post_init__(self) -> None:
        for model, rate in self.rates.items():
            if not 0 <= rate < float("inf"):
                raise UsageError(f"rates: {rate} is no price for {model}", "Give US dollars per GPU-hour.")
        if self.prometheus_url is not None and not _is_web_address(self.prometheus_url):
            raise UsageError(
                "prometheus_url is not a URL",
                "Write it as http://prometheus.example.com:9090, with any password percent-encoded.",
            )


def _is_web_address(url: str) -> bool:
    """A `/`, `?` or `#` in a password ends the host early, and errors would show its first part as such."""
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_host and url.count("@") == parts.netloc.count("@")


def discover(search: Search[KubernetesSettings]) -> Mapping[str, KubernetesSettings]:
    from gpufleet.providers.kubernetes.contexts import choose_contexts  # It brings in the YAML parser.

    return choose_contexts(search)


plugin = Plugin(
    provider="gpufleet.providers.kubernetes.provider:KubernetesProvider",
    settings=KubernetesSettings,
    discover=discover,
    propose=lambda search: discover(Search(all_contexts=True)),
    looks_for="the current context of $KUBECONFIG or ~/.kube/config",
    aliases=("k8s",),
    takes_contexts=True,
)
