import json

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError, UsageError
from gpufleet.providers.kubernetes import KubernetesSettings, discover
from gpufleet.providers.kubernetes.provider import KubernetesProvider
from gpufleet.sdk.plugin import Search

PRICED = KubernetesSettings(context="prod", rates={"H100": 2.1})


@pytest.fixture
def kubeconfig(home):
    path = home / ".kube/config"
    path.parent.mkdir()
    contexts = [{"name": name, "context": {"cluster": name}} for name in ("dev", "prod")]
    path.write_text(json.dumps({"current-context": "dev", "contexts": contexts}))
    return path


def test_nothing_is_found_without_a_kubeconfig():
    assert discover(Search()) == {}


def test_the_current_context_is_found(kubeconfig):
    assert discover(Search()) == {"dev": KubernetesSettings(context="dev")}


def test_a_configured_context_keeps_its_name_and_settings(kubeconfig):
    assert discover(Search(contexts=["prod"], configured={"main": PRICED})) == {"main": PRICED}
    assert list(discover(Search(all_contexts=True, configured={"main": PRICED}))) == ["dev", "main"]


def test_a_context_does_not_take_the_name_of_another_entry(kubeconfig):
    assert list(discover(Search(all_contexts=True, configured={"dev": PRICED}))) == ["dev-context", "dev"]


def test_an_unknown_context_is_refused_with_the_real_ones(kubeconfig):
    with pytest.raises(UsageError, match=r"'prdo'.*dev, prod"):
        discover(Search(contexts=["prdo"]))


@pytest.mark.parametrize("text", ["contexts: [", "contexts: [{name: dev}]"])
def test_a_broken_kubeconfig_becomes_a_failing_provider(kubeconfig, folders, text):
    kubeconfig.write_text(text)
    ((name, settings),) = discover(Search()).items()
    with pytest.raises(ProviderError, match="config"):
        KubernetesProvider(name, settings, folders).inventory(Deadline(30))


@pytest.mark.parametrize("settings", [{"rates": {"H100": -1}}, {"prometheus_url": "prometheus:9090"}])
def test_settings_that_cannot_be_right_are_refused(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        KubernetesSettings(**settings)
