"""Which kubeconfig contexts become providers."""

from contextlib import suppress

from gpufleet.providers.kubernetes import KubernetesSettings
from gpufleet.providers.kubernetes.api.kubeconfig import Kubeconfig, load_kubeconfig
from gpufleet.sdk import FleetError, Search, UsageError

_FALLBACK_NAME = "kubernetes"


def choose_contexts(search: Search[KubernetesSettings]) -> dict[str, KubernetesSettings]:
    """A context that the config file has an entry for keeps that entry's name and settings."""
    configured = {name: _context_of(settings) for name, settings in search.configured.items()}
    try:
        kubeconfig = load_kubeconfig()
    except FleetError:
        if not configured or not set(search.contexts) <= set(configured.values()):
            # Listing it will fail again, and show the user why.
            return {name: KubernetesSettings(context=name) for name in search.contexts} or _unresolved()
        kubeconfig = Kubeconfig()
    known = list(dict.fromkeys([*kubeconfig.contexts, *filter(None, configured.values())]))
    wanted = [*search.contexts, *(known if search.all_contexts else ())]
    if not search.contexts and not search.all_contexts:
        if kubeconfig.current_context not in kubeconfig.contexts:
            return _unresolved() if kubeconfig.contexts else {}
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


def _context_of(settings: KubernetesSettings) -> str | None:
    with suppress(FleetError):
        return settings.context or load_kubeconfig(settings.kubeconfig).current_context
    return None


def _unresolved() -> dict[str, KubernetesSettings]:
    return {_FALLBACK_NAME: KubernetesSettings()}
