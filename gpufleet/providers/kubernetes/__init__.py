"""Kubernetes clusters, through the user's kubeconfig."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpufleet.providers.kubernetes.conventions import OWNER_LABEL
from gpufleet.providers.kubernetes.on_call.actions import ACTIONS
from gpufleet.sdk import FleetError, Plugin, Search, Settings, UsageError
from gpufleet.sdk.catalog import spec
from gpufleet.sdk.settings import check_prometheus_url, check_rates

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
    autoscaling_gpus: tuple[str, ...] = ()  # the models of which an autoscaler adds nodes

    def __post_init__(self) -> None:
        check_rates(self.rates)
        for model in self.autoscaling_gpus:
            if spec(model) is None or ":" in model:
                raise UsageError(
                    f"autoscaling_gpus: {model!r} is no GPU model that gpufleet knows",
                    "List models without counts, as [L4, H100].",
                )
        check_prometheus_url(self.prometheus_url)


def discover(search: Search[KubernetesSettings]) -> dict[str, KubernetesSettings]:
    """The contexts that become providers. One with an entry in the config keeps its name and settings."""
    from gpufleet.providers.kubernetes.api.kubeconfig import Kubeconfig, load_kubeconfig  # It imports YAML.

    def context_of(settings: KubernetesSettings) -> str | None:
        with suppress(FleetError):
            return settings.context or load_kubeconfig(settings.kubeconfig).current_context
        return None

    unresolved = {"kubernetes": KubernetesSettings()}
    configured = {name: context_of(settings) for name, settings in search.configured.items()}
    try:
        kubeconfig = load_kubeconfig()
    except FleetError:
        if not configured or not set(search.contexts) <= set(configured.values()):
            # Listing it will fail again, and show the user why.
            return {name: KubernetesSettings(context=name) for name in search.contexts} or unresolved
        kubeconfig = Kubeconfig()
    known = list(dict.fromkeys([*kubeconfig.contexts, *filter(None, configured.values())]))
    wanted = [*search.contexts, *(known if search.all_contexts else ())]
    if not search.contexts and not search.all_contexts:
        if kubeconfig.current_context not in kubeconfig.contexts:
            return unresolved if kubeconfig.contexts else {}
        wanted = [kubeconfig.current_context or ""]
    chosen: dict[str, KubernetesSettings] = {}
    for context in dict.fromkeys(wanted):
        if context not in known:
            fix = f"The contexts are: {', '.join(known)}." if known else "No kubeconfig was found."
            raise UsageError(f"There is no Kubernetes context {context!r}", fix)
        entries = {name: search.configured[name] for name in configured if configured[name] == context}
        name = f"{context}-context" if context in configured else context  # The name is another entry's.
        chosen |= entries or {name: KubernetesSettings(context=context)}
    return chosen


plugin = Plugin(
    provider="gpufleet.providers.kubernetes.provider:KubernetesProvider",
    settings=KubernetesSettings,
    discover=discover,
    propose=lambda search: discover(Search(all_contexts=True)),
    looks_for="the current context of $KUBECONFIG or ~/.kube/config",
    aliases=("k8s",),
    actions=ACTIONS,
    takes_contexts=True,
    schedules=True,
    has_labels=True,
    type_checked=True,
)
